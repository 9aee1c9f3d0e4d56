"""Nets and functions from C give Python's results, and refuse what they cannot run."""

import os
import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose

import dragonlite as dg
from dragonlite.deploy.targets import Target, own_target, target_named
from dragonlite.errors import ArgumentError, ExportError, NetError
from tests.support import fork_cases, layer_cases
from tests.support.deploy import CLASSIFIER, DETECTOR, FEATURES, outputs, saved
from tests.support.native import Example, build, compile_to, needs_cc, run
from tests.support.nets import conv, inputs, layer
from tests.support.python_layers import python

pytestmark = needs_cc
CASES = layer_cases.CASES | fork_cases.CASES
# The slow checks ask for many examples, and get every layer.
SOME_CASES = list(CASES)[:: 1 if "DRAGONLITE_TEST_EXAMPLES" in os.environ else 16]
RPN = inputs(data=(1, 3, 8, 8), im_info=(1, 3)) + conv("data", "scores", 4, 3, "pad: 1")
RPN += conv("data", "moves", 8, 3, "pad: 1")
PROPOSAL = "proposal_param { stride: 16 ratio: 1 scale: [2, 8] post_nms_top_n: 20 min_size: 4 %s }"


def compiled(folder, text, *flags):
    net, *files = saved(folder, text)
    return net, Example(folder / "out", *files, *flags)


def assert_agree(example, net, **arrays):
    expected = np.concatenate([y.ravel() for y in outputs(net, **arrays).values()])
    assert_allclose(example(*(arrays[name] for name in net.inputs)), expected, 1e-4, 1e-4)


@pytest.mark.parametrize("name", SOME_CASES)
def test_layers(tmp_path, name):
    net, example = compiled(tmp_path, CASES[name].text)
    CASES[name].feed(net)
    arrays = {x: net.blobs[x].data.copy() for x in net.inputs}
    found = run(example.folder, "net.weights", given=b"".join(map(bytes, arrays.values())))
    expected = [y.ravel() for y in net.forward().values()] or [net.blobs["x"].data.ravel()]
    assert_allclose(np.frombuffer(found.stdout, np.float32), np.concatenate(expected), 1e-4, 1e-4)


@pytest.mark.parametrize(
    "text",
    [FEATURES, DETECTOR, DETECTOR.replace("nms_threshold: 0.3", "nms_threshold: 0.7 eta: 0.9")],
    ids=["features", "detector", "adaptive threshold"],
)
def test_batch_and_image_sizes_stay_free(tmp_path, rng, text):
    net, example = compiled(tmp_path, text)
    for shape in [(1, 3, 8, 8), (3, 3, 11, 14), (2, 3, 70, 45)]:
        assert_agree(example, net, data=rng.standard_normal(shape, np.float32))


def test_one_context_follows_a_count_of_boxes_that_changes(tmp_path, rng):
    net, example = compiled(tmp_path, DETECTOR.replace("e_threshold: 0.3", "e_threshold: 0.6"))
    images = [scale * rng.standard_normal((1, 3, 8, 8), np.float32) for scale in (0, 3, 0, 1, 9)]
    expected = [outputs(net, data=x)["boxes"].ravel() for x in images]
    assert len({len(y) for y in expected}) > 2
    found = run(example.folder, "net.weights", given=b"".join(map(bytes, images))).stdout
    assert_allclose(np.frombuffer(found, np.float32), np.concatenate(expected), 1e-4, 1e-4)


@pytest.mark.parametrize(
    ("tops", "more"),
    [("rois", ""), ("a b c", "min_level: 2 max_level: 4 canonical_level: 3 canonical_scale: 40")],
)
def test_proposals(tmp_path, rng, tops, more):
    net, example = compiled(
        tmp_path, RPN + layer("Proposal", "scores moves im_info", tops, PROPOSAL % more)
    )
    for batch, side in [(1, 8), (2, 13)]:
        facts = np.tile(np.float32([16 * side, 16 * side, 1]), (batch, 1))
        images = 0.3 * rng.standard_normal((batch, 3, side, side), np.float32)
        assert_agree(example, net, data=images, im_info=facts)


def test_inputs_that_do_not_fit_get_an_error_with_the_layer_and_the_sizes(tmp_path):
    _, example = compiled(tmp_path, CLASSIFIER)
    assert "axis 2 of input 'data' must have the size 8" in example.complaint(
        np.ones((1, 3, 9, 8), "f")
    )
    assert "has 4 axes, not 2" in example.complaint(np.ones((1, 3), "f"))
    _, example = compiled(tmp_path, inputs(data=(1, 3, 8, 8)) + conv("data", "y", 2, 5))
    assert "layer 'y' (Convolution)" in example.complaint(np.ones((1, 3, 4, 8), "f"))
    for shape in ["-1x3x8x8", "2000000000x3x2000000000x8", "1xx", "99999999999x3x8x8"]:
        assert run(example.folder, "net.weights", shape).returncode == 1
    assert b"ends before" in run(example.folder, "net.weights", given=bytes(8)).stderr


def test_a_bad_index_is_an_error(tmp_path):
    embed = layer("Embed", "x", "y", "embed_param { input_dim: 5 num_output: 2 }")
    _, example = compiled(tmp_path, inputs(x=(2,)) + embed)
    assert len(example(np.float32([0, 4]))) == 4
    assert "layer 'y' (Embed)" in example.complaint(np.float32([0, 5]))


def test_weights_that_are_not_its_own_are_refused(tmp_path):
    _, example = compiled(tmp_path, FEATURES)
    own, x = (example.folder / "net.weights").read_bytes(), np.ones((1, 3, 8, 8), "f")
    assert own[:24] == b"DragonLite wghts\1\0\0\0\0\0\0\0"
    compile_to(tmp_path / "other", *saved(tmp_path, FEATURES)[1:])
    retrained = (tmp_path / "other/net.weights").read_bytes()
    flipped = (
        own[:at] + bytes([own[at] ^ 128]) + own[at + 1 :] for at in (0, 16, 71, len(own) - 1)
    )
    for content in (retrained, own[:-1], own + b"\0", b"", *flipped):
        (example.folder / "bad").write_bytes(content)
        assert "not those that were written" in example.complaint(x, weights="bad")
    assert "cannot be opened" in example.complaint(x, weights="missing")


@pytest.mark.skipif(own_target().processor == "arm64", reason="every Arm has all that we use")
def test_a_processor_that_lacks_instructions_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(Target, "cpuid_masks", [1 << 16, 0, 0, 0])  # a bit that none has
    assert "lacks instructions" in compiled(tmp_path, FEATURES)[1].complaint(
        np.ones((1, 3, 8, 8), "f")
    )


@pytest.mark.skipif(own_target().processor == "arm64", reason="it runs x86 code")
@pytest.mark.parametrize("level", ["x86-64", "x86-64-v2", "x86-64-v3"])
def test_lower_levels_of_x86(tmp_path, rng, level):
    net, example = compiled(tmp_path, DETECTOR, "--target", min(level, own_target().processor))
    assert_agree(example, net, data=rng.standard_normal((2, 3, 20, 17), np.float32))


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("aarch64-linux-gnu", b"\x7fELF"),
        ("arm64-apple-darwin", b"\xcf\xfa\xed\xfe\x0c"),
        ("macos-x86-64-v3", b"\xcf\xfa\xed\xfe\x07"),
        ("windows-avx2", b"\x64\x86"),
        ("windows-arm64", b"\x64\xaa"),
    ],
)
def test_other_systems_get_their_own_kind_of_object(tmp_path, name, start):
    compile_to(tmp_path, *saved(tmp_path, FEATURES)[1:], "--target", name)
    assert (tmp_path / "net.o").read_bytes().startswith(start)


@pytest.mark.parametrize("target", ["linux-x86-64-v4-bf16", "macos-arm64-bf16"])
def test_bfloat16_compiles_for_other_processors(tmp_path, target):
    files = saved(tmp_path, FEATURES)[1:]
    compile_to(tmp_path, *files, "--target", target, "--precision", "bfloat16")
    assert target in (tmp_path / "net.h").read_text()
    compile_to(tmp_path, *files, "--target", target)
    assert target not in (tmp_path / "net.h").read_text()


@pytest.mark.filterwarnings("ignore:no kernels")
def test_bfloat16_gives_what_python_gives(tmp_path, rng):
    with dg.precision_scope("bfloat16"):
        net, example = compiled(tmp_path, CLASSIFIER, "--precision", "bfloat16")
    assert_agree(example, net, data=rng.standard_normal((3, 3, 8, 8), np.float32))


def test_names_of_targets():
    assert target_named("arm64-dotprod-bf16").extensions == ("bf16", "dotprod")
    assert target_named("x86_64-w64-mingw32")[:2] == ("mingw", "x86-64")
    assert target_named("x86_64-pc-windows-msvc")[:2] == ("windows", "x86-64")
    for name in ("riscv64", "linux-macos", "x86-64-v9", "x86-64-v2-vnni", "arm64-vnni"):
        with pytest.raises(ArgumentError, match="no target"):
            target_named(name)


@pytest.mark.skipif(not shutil.which("c++"), reason="there is no C++ compiler")
def test_two_nets_in_one_cpp_program(tmp_path):
    for name, text in (("one", FEATURES), ("two", CLASSIFIER)):
        compile_to(tmp_path, *saved(tmp_path, text)[1:], "--name", name)
    (tmp_path / "both.cpp").write_text("""#include "one.h"
#include "two.h"
int main() {
    dl_model *models[2];
    if (one_load("two.weights", models) != DL_BAD_WEIGHTS || models[0]) return 1;
    if (one_load("one.weights", models) || two_load("two.weights", models + 1)) return 2;
    for (dl_model *model : models) {
        dl_context *context;
        if (dl_create(model, 3, &context) || dl_run(context) || dl_output(context, 1)) return 3;
        printf("%s %zu ", dl_output(context, 0)->name, dl_output(context, 0)->count);
        dl_destroy(context);
        dl_unload(model);
    }
    return dl_run(nullptr) != DL_BAD_ARGUMENT;
}
""")
    build(tmp_path, "both.cpp", "one.o", "two.o", compiler=("c++", "-std=c++11", "-O2"))
    done = run(tmp_path)
    assert (done.returncode, done.stdout) == (0, b"pool 64 prob 5 ")


def test_names_stay_text(tmp_path):
    odd = r"*/ #error {0} %s $name \\ ??/"
    _, example = compiled(tmp_path, FEATURES.replace('"data"', f'"{odd}"'))
    assert "#error {0} %s $name" in example.complaint(np.ones((1, 2, 8, 8), "f"))
    with pytest.raises(ArgumentError, match="cannot start the names"):
        compile_to(tmp_path, *saved(tmp_path, FEATURES)[1:], "--name", "a;b")


def test_a_saved_function_with_a_loop_and_whole_numbers(tmp_path, rng):
    x = dg.Tensor("x", (None, 2, 3))
    with dg.phase_scope("TEST"):
        function = dg.function(x, dg.ops.argmax(dg.nn.LSTM(3, 4)(x)[0], axis=2))
    function.save(tmp_path / "f.dlg")
    example = Example(tmp_path, tmp_path / "f.dlg")
    for steps in (1, 9):
        value = rng.standard_normal((steps, 2, 3), np.float32)
        assert example(value, dtype=np.int64).tolist() == function(value).ravel().tolist()
    dg.function(x, dg.ops.dropout(x)).save(tmp_path / "random.dlg")
    with pytest.raises(ExportError, match="changes no variable"):
        compile_to(tmp_path, tmp_path / "random.dlg")


def test_a_layer_that_is_pinned_to_training_is_refused(tmp_path):
    with pytest.raises(ExportError, match=r"layer 'y'.*draws random numbers"):
        compiled(tmp_path, inputs(x=(2,)) + layer("Dropout", "x", "y", "phase: TRAIN"))


@pytest.mark.usefixtures("python_layers")
def test_a_python_layer_is_refused_by_name_and_the_parts_round_it_compile(tmp_path, rng):
    tail = conv("relayed", "last", 2, 1)
    net, *files = saved(tmp_path, FEATURES + python("Relay", "pool", "relayed") + tail)
    with pytest.raises(ExportError, match=r"layer 'relayed' \(Python\): it runs Python"):
        compile_to(tmp_path / "out", *files)
    assert not (tmp_path / "out").exists()
    x = rng.standard_normal((2, 3, 8, 8), np.float32)
    expected = outputs(net, data=x)["last"]
    middle = net.blobs["pool"].data
    assert_allclose(
        Example(tmp_path / "b", *files, "--from", "relayed")(middle), expected.ravel(), 1e-4, 1e-5
    )

    text = (tmp_path / "net.prototxt").read_text()
    (tmp_path / "net.prototxt").write_text(text.replace('module: "', 'module: "missing_'))
    assert_allclose(Example(tmp_path / "a", *files, "--to", "pool")(x), middle.ravel(), 1e-4, 1e-5)
    with pytest.raises(NetError, match="state the shape"):
        compile_to(tmp_path / "b", *files, "--from", "relayed")
    example = Example(tmp_path / "b", *files, "--from", "relayed=1x4x4x4")
    assert_allclose(example(middle), expected.ravel(), 1e-4, 1e-5)


def test_a_layers_name_cuts_where_it_stands_even_in_place(tmp_path, rng):
    _, *files = saved(tmp_path, FEATURES)
    x = rng.standard_normal((1, 4, 8, 8), np.float32)
    example = Example(tmp_path / "out", *files, "--from", "relu", "--to", "relu")
    assert example(x).tolist() == x.clip(0).ravel().tolist()
    for flags, problem in [
        (["--to", "pol"], "did you mean 'pool'"),
        (["--from", "pool", "--to", "conv"], "leads to none"),
    ]:
        with pytest.raises(ArgumentError, match=problem):
            compile_to(tmp_path / "out", *files, *flags)
    with pytest.raises(NetError, match="weights are not given"):
        compile_to(tmp_path / "out", files[0])
