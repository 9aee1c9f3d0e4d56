"""`upgrade`, read back by protobuf."""

from pathlib import Path

import pytest
from google.protobuf import text_format

from dragonlite.proto import caffe_pb2

OLD = 'name: "n" layers { name: "a" type: RELU bottom: "x" top: "x" }'
NEW = 'name: "n" layer { name: "a" type: "ReLU" bottom: "x" top: "x" }'


@pytest.mark.parametrize(
    ("old", "new", "kind"),
    [
        (OLD, NEW, "Net"),
        (f"# base_lr: 1\ndebug_info: true {OLD}", f"debug_info: true {NEW}", "Net"),
        ("base_lr: 1 solver_type: ADAGRAD", 'base_lr: 1 type: "AdaGrad"', "Solver"),
        (
            f"debug_info: true net_param {{ {OLD} }} base_lr: 1",
            f"debug_info: true net_param {{ {NEW} }} base_lr: 1",
            "Solver",
        ),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_text_in_place_and_then_again(command, old, new, kind, encoding):
    message = getattr(caffe_pb2, f"{kind}Parameter")
    Path("f").write_text(old, encoding)
    assert "already" not in command("upgrade f f")
    assert "in the current syntax already" in command("upgrade f f")
    assert text_format.Parse(Path("f").read_text(), message()) == text_format.Parse(new, message())


@pytest.mark.parametrize("name", [None, ""], ids=["no name", "an empty name"])
def test_weights(command, name):
    blob = {"num": 1, "channels": 1, "height": 1, "width": 2, "data": [3, 4]}
    layer = {"name": "ip", "blobs": [blob]}
    old = caffe_pb2.NetParameter(name=name, input=["x"], layers=[layer | {"type": "INNER_PRODUCT"}])
    Path("old").write_bytes(old.SerializeToString())
    assert command("upgrade old new") == "Wrote the upgraded weights to new\n"
    expected = caffe_pb2.NetParameter(name=name, layer=[layer | {"type": "InnerProduct"}])
    assert caffe_pb2.NetParameter.FromString(Path("new").read_bytes()) == expected


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"base_lr: 1\nmomentun: 2", "old:2: "),
        (b"name: 'n'\nlayers { type: RELLU }", "old:2: "),
        (b"\x89HDF\r\n\x1a\n" + bytes(99), "HDF5"),
        (b"\x00\x01\x02\x03", "old"),
    ],
)
def test_a_bad_file_is_named_and_nothing_is_written(command, content, complaint):
    Path("old").write_bytes(content)
    assert complaint in command("upgrade old new", 1)
    assert not Path("new").exists()
