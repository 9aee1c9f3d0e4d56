import contextvars
import struct
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import dragonlite as dg
from dragonlite import ops
from dragonlite.errors import (
    ArgumentError,
    DTypeError,
    FormatError,
    GraphError,
    MissingFileError,
    ShapeError,
    UnknownNameError,
)
from dragonlite.graph.defaults import Defaults


@pytest.mark.parametrize(
    ("declared", "value", "dtype", "expected"),
    [
        ({"dtype": "int32"}, np.ones(2), "float64", "int32"),
        ({"shape": (2,)}, np.ones(2), None, "float32"),
        ({}, np.ones(2), "int64", "int64"),
        ({}, np.ones(2), None, "float64"),
        (None, np.ones(2, bool), None, "bool"),
        (None, np.int32(1), None, "int32"),
        (None, [1, 1], None, "float32"),
    ],
)
def test_the_dtype_of_what_is_fed(declared, value, dtype, expected, workspace):
    if declared is not None:
        dg.Tensor("x", **declared)
    x = workspace.feed("x", value, dtype)
    assert workspace.fetch("x").dtype == dg.function([], x.copy())().dtype == expected
    workspace.feed(x, np.ones(2, np.uint8))
    assert workspace.fetch(x).dtype == expected


def test_feeding_reaches_a_compiled_function_and_copies(workspace, backend):
    early = dg.Tensor.Ref("x")
    run = dg.function([], early * 2)
    assert early not in workspace
    array = np.array([2**40 + 1])
    with dg.name_scope("ignored"):
        workspace.feed(early, array)
    array[0] = 0
    assert run().tolist() == [2**41 + 2]
    workspace.feed("x", [[1, 2], [3, 2**40 + 1]])
    assert run().tolist() == [[2, 4], [6, 2**41 + 2]]
    assert workspace.has(early)
    assert list(workspace) == ["x"]
    assert workspace["x"] not in dg.Workspace()


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda w: w.fetch("weigth"), UnknownNameError, "did you mean 'weight'"),
        (lambda w: w.fetch(3), DTypeError, "a tensor or a name"),
        (lambda w: w.fetch(dg.Tensor("empty")), GraphError, "'empty' has no value"),
        (lambda w: w.feed("weight", [1]), ShapeError, r"has shape \(2,\), not \(1,\)"),
        (lambda w: w.feed(w["weight"] + 1, [1, 2]), GraphError, "is computed"),
        (lambda w: w.feed("new", "text"), DTypeError, "array of numbers"),
        (lambda w: w.feed("", 1), ArgumentError, "empty name"),
        (lambda w: w.alias(dg.Tensor("other"), "weight"), ArgumentError, "a tensor has it"),
        (lambda w: w.merge_from({}), DTypeError, "takes a workspace"),
        (lambda w: w.save("file", [dg.shared(1)]), ArgumentError, "no name"),
        (lambda w: w.save(["weight"]), DTypeError, "a path is needed"),
        (lambda w: dg.run_operator("relu"), DTypeError, "an operator first"),
    ],
)
def test_mistakes(call, kind, message, workspace):
    dg.shared([1.0, 2.0], "weight")
    with pytest.raises(kind, match=message):
        call(workspace)
    assert "new" not in workspace


def test_an_alias_can_move_under_a_compiled_function(workspace):
    run = dg.function([], dg.Tensor.Ref("current") + 0)
    for name, value in [("a", 1), ("b", 2)]:
        dg.shared(value, name)
        workspace.alias(name, "current")
        assert run() == value
    workspace.feed("current", 5)
    assert workspace.fetch("b") == 5


def test_reset_and_clear(workspace):
    w = dg.shared([1.0, 2.0], "w")
    run = dg.function([], w + 1)
    assert run().tolist() == [2, 3]
    workspace.reset("w")
    assert w.storage.memory.untouched
    assert run().tolist() == [1, 1]
    workspace.clear()
    assert workspace.names() == []
    assert (dg.Tensor("w").name, run().tolist()) == ("w", [1, 1])


def test_merging_shares_tensors_and_keeps_its_own(workspace):
    other = dg.Workspace()
    other.feed("both", 1), other.feed("theirs", 2), workspace.feed("both", 3)
    workspace.merge_from(other)
    workspace.feed("theirs", 4)
    assert (workspace.fetch("both"), other.fetch("theirs")) == (3, 4)


def test_a_generated_name_never_collides_with_an_explicit_one(workspace):
    assert [dg.Tensor(name).name for name in ("x_1", "x", "x")] == ["x_1", "x", "x_2"]
    promised = workspace.unique_name("x")
    assert (promised, workspace.unique_name("x"), dg.Tensor("x").name) == ("x_3", "x_4", "x_5")
    assert dg.Tensor(promised).name == promised
    assert dg.Tensor("x_2").name == "x_2_1"
    assert [dg.constant(1, name="x").name for _ in range(2)] == ["x:0", "x_1:0"]


def test_defaults_nest_and_belong_to_a_thread(workspace):
    together = threading.Barrier(2, timeout=60)

    def declare(name):
        with dg.Workspace().as_default() as own:
            together.wait()
            dg.Tensor(name)
            together.wait()
        return own.names()

    with dg.Workspace().as_default() as inner, ThreadPoolExecutor(2) as threads:
        assert list(threads.map(declare, "ab")) == [["a"], ["b"]]
        assert dg.get_default_workspace() is inner
    assert dg.get_default_workspace() is workspace


def test_the_default_is_reset_only_outside_every_block(monkeypatch):
    with pytest.raises(GraphError, match="inside an as_default"):
        dg.reset_default_workspace()
    monkeypatch.setattr(Defaults, "outermost", dg.Workspace())
    outside = contextvars.Context()
    old = outside.run(dg.shared, 1, "x")
    outside.run(dg.reset_default_workspace)
    assert outside.run(dg.get_default_workspace).names() == []
    assert old.get_value() == 1


def test_running_one_operator(backend, workspace):
    array = np.array([[-1.0, 2.0], [3.0, -4.0]])
    assert dg.run_operator(ops.relu, array).tolist() == [[0, 2], [3, 0]]
    assert dg.run_operator(ops.concat, [array, dg.shared(array)], axis=1).shape == (2, 4)
    mean, variance = dg.run_operator(ops.moments, array, 0)
    assert (mean.tolist(), variance.tolist(), mean.dtype) == ([1, -1], [4, 9], "float64")
    assert workspace.names() == []


@pytest.fixture
def saved(tmp_path):
    with dg.Workspace().as_default() as source:
        dg.shared([[1.0, 2.0]], "w"), dg.shared(True, "flag"), dg.shared(np.zeros((0, 3)), "none")
        dg.shared(2**60 + 1, "count"), dg.constant(7), dg.Tensor("input")
        source.alias("w", "weights")
        source.save(tmp_path / "state")
    return tmp_path / "state"


def test_restore_fills_the_names_that_the_workspace_has(saved, workspace):
    w, count, flag = dg.Tensor("w", (1, 2), "float64"), dg.Tensor("count"), dg.shared(False, "flag")
    dg.constant(8), dg.Tensor("weights")
    assert workspace.restore(saved) == ["w", "flag", "count"]
    assert (w.get_value().tolist(), count.get_value(), flag.get_value()) == ([[1, 2]], 2**60 + 1, 1)
    assert workspace.fetch("Const:0") == 8


@pytest.mark.parametrize(
    ("declare", "kind", "message"),
    [
        (lambda: dg.Tensor("count", (1,)), ShapeError, r"shape \(1,\), but \(\) in .*state"),
        (lambda: dg.Tensor("none").set_value([1]), ShapeError, "nothing was restored"),
        (lambda: dg.Tensor("count", (), "int32"), DTypeError, "values that int32 cannot"),
    ],
)
def test_nothing_is_half_restored(declare, kind, message, saved, workspace):
    w = dg.shared([[0.0, 0.0]], "w")
    declare()
    with pytest.raises(kind, match=message):
        workspace.restore(saved)
    assert not w.get_value().any()


def test_files_that_cannot_be_restored(saved, workspace):
    with pytest.raises(UnknownNameError, match="none of the tensors"):
        workspace.restore(saved)
    with pytest.raises(MissingFileError, match="did you mean 'state'"):
        workspace.restore(saved.with_name("stat"))
    good = saved.read_bytes()
    for content, message in [
        (good[:20], "cut short"),
        (good[:-1], "checksum"),
        (good[:-1] + b"?", "checksum"),
        (good[:16] + struct.pack("<I", 2) + good[20:], "version 2.*\n.*upgrade"),
        (b"\x80\x04 a pickle", "not a saved workspace"),
    ]:
        saved.write_bytes(content)
        with pytest.raises(FormatError, match=message):
            workspace.restore(saved)


def test_a_failed_save_keeps_the_old_file(saved, workspace):
    before = saved.read_bytes()
    with pytest.raises(GraphError, match="has no value"):
        workspace.save(saved, [dg.shared(1, "a"), dg.Tensor("b")])
    assert saved.read_bytes() == before
    assert [path.name for path in saved.parent.iterdir()] == ["state"]
