import math

import pytest
from google.protobuf import text_format
from hypothesis import given, settings
from hypothesis import strategies as st

from dragonlite.caffe.formats.prototxt import Source, parse_prototxt, read_prototxt
from dragonlite.errors import FormatError, MissingFileError, Origin
from dragonlite.proto import caffe_pb2

Net, Solver = caffe_pb2.NetParameter, caffe_pb2.SolverParameter

NET_TEXT = """\
name: "tiny"  # a comment
layer { name: "data" type: "Input" top: "data" }
layer {
  name: "stem"
  type: "Convolution"
  convolution_param {
    num_output: 4
    stride: [1,
             2]
  }
}
"""


def parsed_net(text):
    return parse_prototxt(text, Net, "net.prototxt")[0]


def test_source_knows_the_line_of_every_field():
    _, source = parse_prototxt(NET_TEXT, Net, "net.prototxt")
    stem = source.child("layer", 1)
    convolution = stem.child("convolution_param")
    assert [source.child("layer").line, stem.line, convolution.line] == [2, 3, 6]
    assert [convolution.child("stride", index).line for index in range(3)] == [8, 9, 6]
    assert stem.child("pooling_param").child("pad").line == 3
    assert stem.origin("stem", "Convolution") == Origin("net.prototxt", 3, "stem", "Convolution")
    assert Source.unknown("made.prototxt").child("layer", 2).origin() == Origin("made.prototxt")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("name: 'a#b' \"c\"; force_backward: t,", Net(name="a#bc", force_backward=True)),
        (r'name: "\303\251\x41\u00e9\\\"\?"', Net(name='éAé\\"?')),
        (r'name: "\xb5"', Net(name=r"\xb5")),
        ("input_dim: [1, 0x10, 010, - 3] input_dim: []", Net(input_dim=[1, 16, 8, -3])),
        ("force_backward: 0x1", Net(force_backward=True)),
        ("layer: [{}, <name: 'b'>] state {}", Net(layer=[{}, {"name": "b"}], state={})),
        ("state { phase: 0 }", Net(state={"phase": "TRAIN"})),
        ("name:\u00a0'pasted'\u200b", Net(name="pasted")),
        (
            "layer { loss_weight: [1.0f, 2F, .5, 5., -1E+2, 1e40, -Infinity] }",
            Net(layer=[{"loss_weight": [1, 2, 0.5, 5, -100, math.inf, -math.inf]}]),
        ),
    ],
)
def test_accepted_spellings(text, expected):
    assert parsed_net(text) == expected


@pytest.mark.parametrize(
    "content",
    [
        NET_TEXT.encode("utf-8-sig"),
        NET_TEXT.encode("utf-16"),
        NET_TEXT.encode("utf-16-le"),
        NET_TEXT.encode("utf-32"),
        NET_TEXT.replace("\n", "\r\n").encode(),
        NET_TEXT.replace("\n", "\r").encode(),
        NET_TEXT.replace("a comment", "卷积层").encode("gbk"),
    ],
    ids=["bom", "utf-16", "utf-16 with no mark", "utf-32", "crlf", "cr", "gbk"],
)
def test_encodings_and_line_ends(tmp_path, content):
    path = tmp_path / "net.prototxt"
    path.write_bytes(content)
    net, source = read_prototxt(path, Net)
    assert net == text_format.Parse(NET_TEXT, Net())
    assert source.child("layer", 1).origin() == Origin(str(path), 3)


@pytest.mark.parametrize(
    ("old", "new", "line", "fact"),
    [
        ("stride", "strid", 8, "did you mean 'stride'?"),
        ("convolution_param", "convoluton_param", 6, "did you mean 'convolution_param'?"),
        ("convolution_param", "wavelet_param", 6, "fork"),
        ("num_output: 4", "engine: CUDN", 7, "did you mean 'CUDNN'?"),
        ("num_output: 4", 'engine: "CUDNN"', 7, "remove the quotes"),
        ("num_output: 4", "num_output: -4", 7, "from 0 to"),
        ("num_output: 4", "num_output: 4.0", 7, "whole number"),
        ("num_output: 4", "num_output: 4,5", 7, "as a list"),
        ("num_output: 4", "num_output: [4]", 7, "not a list"),
        ("num_output: 4", "num_output = 4", 7, "colon"),
        ("num_output: 4", "num_output: ${classes}", 7, "template"),
        ("num_output: 4", "num_output: 4\nnum_output: 5", 8, "line 7 already"),
        ("num_output: 4", "// four", 7, "comments start with #"),
        ("num_output: 4", 'weight_filler: "xavier"', 7, "weight_filler { type"),
        ("num_output: 4", 'top: "x"', 7, "closing brace"),
        ("  convolution_param", "  num_output: 3 convolution_param", 6, "'convolution_param'"),
        ("  convolution_param", "  clip_param { min: 0 } convolution_param", 6, "lacks 'max'"),
        ("  convolution_param", r'  top: "C:\data" convolution_param', 6, "Windows path"),
        ("  convolution_param", "  top: \u201cx\u201d convolution_param", 6, "curly"),
        ("  convolution_param", '  top: "x\n convolution_param', 6, "close the string"),
        ("  convolution_param", "  top: x convolution_param", 6, "quotes"),
        ("2]", "2", 10, "']'"),
        ("  }\n}", "  }", 3, "closing brace"),
        ('  name: "stem"', '  botom: "x" name: "stem"', 4, "did you mean 'bottom'?"),
    ],
)
def test_a_mistake_names_its_line_its_layer_and_a_remedy(old, new, line, fact):
    with pytest.raises(FormatError) as caught:
        parsed_net(NET_TEXT.replace(old, new))
    assert caught.value.origin == Origin("net.prototxt", line, "stem", "Convolution")
    assert fact in str(caught.value)


@pytest.mark.parametrize(
    ("text", "message_type", "fact"),
    [
        ('net: "a"', Net, "solver's field"),
        (NET_TEXT, Solver, "net's field"),
        ("layer { } }", Net, "no opening"),
        ('layer { } top: "x" }', Net, "brace too many"),
        ('layers { type: "ReLU" }', Net, "write `layer`"),
        ("layer { type: RELU }", Net, "older `layers`"),
        ('layers { layer { name: "old" type: "conv" size: 3 } }', Net, r"layer 'old' \(conv\)"),
    ],
)
def test_mistakes_of_structure(text, message_type, fact):
    with pytest.raises(FormatError, match=fact):
        parse_prototxt(text, message_type, "file")


@pytest.mark.parametrize(
    ("content", "fact"),
    [
        (b"", "empty"),
        (b'\x1b[32mname: "n"', "expected the name of a field"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (Net(name="n", layer=[{"blobs": [{"data": [1]}]}]).SerializeToString(), "binary"),
    ],
)
def test_files_that_are_not_prototxts(tmp_path, content, fact):
    (tmp_path / "given").write_bytes(content)
    with pytest.raises(FormatError, match=f"given.*{fact}"):
        read_prototxt(tmp_path / "given", Net)


def test_a_missing_file_suggests_its_neighbour(tmp_path):
    (tmp_path / "deploy.prototxt").touch()
    with pytest.raises(MissingFileError, match=r"did you mean 'deploy\.prototxt'"):
        read_prototxt(tmp_path / "delpoy.prototxt", Net)


def scalar_values(field):
    return {
        field.TYPE_BOOL: st.booleans(),
        field.TYPE_STRING: st.text(st.characters(codec="utf-8"), max_size=6),
        field.TYPE_BYTES: st.binary(max_size=6),
        field.TYPE_UINT64: st.integers(0, 2**64 - 1),
        field.TYPE_FLOAT: st.floats(width=32, allow_nan=False),
        field.TYPE_DOUBLE: st.floats(allow_nan=False),
        field.TYPE_INT32: st.integers(-(2**31), 2**31 - 1),
        field.TYPE_INT64: st.integers(-(2**63), 2**63 - 1),
        field.TYPE_UINT32: st.integers(0, 2**32 - 1),
    }[field.type]


def fill_at_random(draw, message):
    fields = [f for f in message.DESCRIPTOR.fields if f.name != "clip_param"]
    for field in draw(st.lists(st.sampled_from(fields), min_size=1, max_size=5)):
        member = getattr(message, field.name)
        repeated = hasattr(member, "append")
        if field.message_type:
            fill_at_random(draw, member.add() if repeated else member)
            continue
        if field.enum_type:
            value = draw(st.sampled_from([value.number for value in field.enum_type.values]))
        else:
            value = draw(scalar_values(field))
        if repeated:
            member.append(value)
        else:
            setattr(message, field.name, value)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.data(), st.sampled_from([Net, Solver, caffe_pb2.LayerParameter]))
def test_reads_whatever_protobuf_prints(data, message_type):
    message = message_type()
    fill_at_random(data.draw, message)
    options = ("as_one_line", "pointy_brackets", "use_short_repeated_primitives", "force_colon")
    style = {option: data.draw(st.booleans()) for option in options}
    text = text_format.MessageToString(message, as_utf8=False, **style)
    assert parse_prototxt(text, message_type, "file")[0] == message


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    st.integers(0, len(NET_TEXT)),
    st.integers(0, 8),
    st.text("{}<>[]:,;\"'\\#-.e0 \nx\udcb5", max_size=3),
)
def test_damaged_text_is_refused_or_read_as_protobuf_reads_it(start, length, insert):
    text = NET_TEXT[:start] + insert + NET_TEXT[start + length :]
    try:
        net = parsed_net(text)
    except FormatError as error:
        assert error.origin.line and error.fix
        str(error).encode()
    else:
        if text.isascii():
            assert net == text_format.Parse(text, Net())
