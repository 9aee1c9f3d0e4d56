"""Weights by path, and what a notebook's reruns leave behind."""

import gc
import weakref

import numpy as np
import pytest

import dragonlite as dg
from dragonlite import nn, ops
from tests.support.graphs import assert_close, normal


class Parts(nn.Model):
    def __init__(self):
        self.stem = nn.Sequential(nn.Linear(2, 3), ops.relu, nn.BatchNorm(3))
        self.heads = nn.ModelDict(left=nn.Linear(3, 1, bias=False))
        self.blocks = nn.ModelList([nn.RMSNorm(3)])
        self.plain = [nn.RMSNorm(3)]


def test_keys_do_not_depend_on_what_else_was_built():
    statistics = ["weight", "bias", "running_mean", "running_var", "num_batches_tracked"]
    keys = ["stem.0.weight", "stem.0.bias", *(f"stem.2.{key}" for key in statistics)]
    keys += ["heads.left.weight", "blocks.0.weight", "plain.0.weight"]
    assert [list(Parts().state_dict()) for _ in range(2)] == [keys, keys]


def test_containers_are_indexed():
    model = Parts()
    assert (len(model.stem), model.stem[1], len(model.stem[:2])) == (3, ops.relu, 2)
    assert (model.heads.keys(), "left" in model.heads) == (["left"], True)
    model.blocks[0] = nn.LayerNorm(3)
    assert "blocks.0.bias" in model.state_dict()


def test_a_mismatch_lists_everything_and_changes_nothing():
    model = Parts()
    before = model.state_dict()
    values = {key: x + 1 for key, x in before.items() if key != "stem.0.bias"}
    values |= {"extra": np.zeros(1), "stem.0.weight": np.zeros((2, 3))}
    lists = r"missing: stem.0.bias\s+unexpected: extra\s+misshapen: stem.0.weight is \(2, 3\)"
    with pytest.raises(dg.Error, match=lists):
        model.load_state_dict(values)
    np.testing.assert_equal(model.state_dict(), before)

    del values["stem.0.weight"]
    found = model.load_state_dict(values, strict=False)
    assert found == (["stem.0.weight", "stem.0.bias"], ["extra"])
    assert model.blocks[0].weight.get_value().tolist() == [2, 2, 2]


def test_a_cut_file_is_named(tmp_path):
    Parts().save_weights(path := tmp_path / "cut.safetensors")
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(dg.Error, match=r"cut\.safetensors' is no whole safetensors file"):
        Parts().load_weights(path)


def test_a_cell_that_runs_again_frees_its_old_model(rng):
    def cell():
        model, x = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)), dg.Tensor("x")
        loss = (model(x) ** 3).sum()
        step = dg.function(x, loss, updater=dg.updaters.Adam().minimize(loss, model))
        step(x=normal(rng, 2, 4))
        return weakref.ref(model[0].weight), step

    old, _ = cell()
    new, _ = cell()
    gc.collect()
    assert (old() is None, new() is None) == (True, False)


def test_restoring_into_a_namesake_warns(tmp_path, workspace):
    dg.shared([1.0], "w")
    workspace.save(tmp_path / "saved")
    dg.shared([2.0], "w")
    with pytest.warns(UserWarning, match="w_1"):
        workspace.restore(tmp_path / "saved")


def test_a_cache_gives_what_the_whole_sequence_does(backend, rng):
    blocks, cache = [nn.TransformerBlock(8, 2) for _ in range(2)], nn.KeyValueCache(7, batch=2)
    x, values = dg.Tensor("x", (2, None, 8)), normal(rng, 2, 7, 8)
    whole, stepped = x + ops.arange(x.shape[1])[:, None], x + cache.positions(x)[:, None]
    for block in blocks:
        whole, stepped = block(whole, causal=True), block(stepped, causal=True, cache=cache)
    expected, step = dg.function(x, whole)(values), dg.function(x, stepped)
    for cuts in [3, 4, 5], [1]:
        cache.reset()
        parts = [step(part) for part in np.split(values, cuts, 1)]
        assert_close(np.concatenate(parts, 1), expected, 2e-5)
    with pytest.raises(dg.Error, match="reset the cache"):
        step(values[:, :1])
    assert cache.length == 7
