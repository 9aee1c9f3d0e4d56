"""SaveManager."""

import os
import pickle

import numpy as np
import pytest

import dragonlite as dg
from dragonlite import nn, train
from dragonlite.errors import FileError, FormatError, MissingFileError, ShapeError


@pytest.fixture
def saver(tmp_path):
    (tmp_path / "run").mkdir()
    return train.SaveManager(tmp_path / "run" / "a_")


def test_the_best_state_is_kept_and_loaded(case, saver, tmp_path):
    states = []
    for loss in (3, 1, 1, 2):
        saver.update(case.net, *case.epoch(), loss, 0.5)
        states.append(case.values())
    names = sorted(path.name for path in (tmp_path / "run").iterdir())
    assert names == ["a_ta.npy", "a_tl.npy", "a_va.npy", "a_vl.npy", "a_weights"]

    later = train.SaveManager(saver.root)
    later.load(case.net, stats_only=True)
    assert (later.epoch(), later.vl, later.tl, later.state_dict) == (
        5,
        [3, 1, 1, 2],
        saver.tl,
        None,
    )
    later.load(case.net, raw=True)
    assert later.state_dict["conv1/weight"].shape == (3, 2, 3, 3)
    np.testing.assert_array_equal(case.values(), states[3])
    later.load(case.net)
    np.testing.assert_array_equal(case.values(), states[1])


@pytest.mark.parametrize(("weight", "loss"), [(np.nan, 1), (np.inf, 1), (0, np.nan)])
def test_a_lock_and_a_refresh_that_restores(case, saver, weight, loss, capsys):
    case.epoch()
    saver.update(case.net, 1, 1, 2, 1)
    good = case.values()
    case.bias.set_value([weight, 0, 0])
    saver.update(case.net, 1, 1, loss, 1)
    case.bias.set_value([1, 2, 3])
    saver.update(case.net, 1, 1, 1, 1)
    assert capsys.readouterr().out == "NaN in update. Locking. Call refresh() to reset\n" * 2
    assert (saver.lock, saver.vl) == (True, [2])
    saver.refresh(case.net)
    np.testing.assert_array_equal(case.values(), good)
    case.bias.set_value([1, 2, 3])
    saver.update(case.net, 1, 1, 1, 1)
    assert saver.state_dict["fc/bias"].tolist() == [1, 2, 3]


@pytest.mark.parametrize("named", [True, False])
def test_refresh_clears_the_momentum(case, saver, named):
    saver.update(case.net, 1, 1, 1, 1)
    case.epoch()
    expected = case.values()
    saver.refresh(case.net, case.opt if named else None)
    case.epoch()
    np.testing.assert_array_equal(case.values(), expected)


def test_refresh_before_any_save_unlocks(case, saver):
    saver.update(case.net, 1, 1, np.nan, 1)
    with pytest.warns(UserWarning, match="no state has been kept"):
        saver.refresh(case.net)
    assert not saver.lock


def test_a_file_fits_a_second_model_of_the_workspace_and_no_other(saver):
    first, second = nn.Dense(2, 3), nn.Dense(2, 3)
    saver.update(first, 1, 1, 1, 1)
    saver.load(second)
    np.testing.assert_array_equal(second.weight.get_value(), first.weight.get_value())
    other = nn.Dense(2, 3, bias=False)
    with pytest.raises(ShapeError, match=r"bias is absent in the model, but \(3,\)"):
        saver.load(other)
    assert (other.weight.get_value() != first.weight.get_value()).all()


def test_a_failed_write_leaves_the_old_file(saver, monkeypatch):
    model = nn.Dense(1, 1)
    saver.update(model, 1, 1, 2, 1)
    model.bias.set_value([5])

    def disk_full(file, *arrays, **named):
        file.write(b"half")
        raise OSError(28, os.strerror(28))

    monkeypatch.setattr(np, "savez", disk_full)
    with pytest.raises(FileError, match="cannot write"):
        saver.update(model, 1, 1, 1, 1)
    saver.load(model)
    assert (model.bias.get_value(), saver.vl) == (0, [2])


def test_bad_files(saver, tmp_path):
    model, path = nn.Dense(1, 1), tmp_path / "run" / "a_weights"
    with pytest.raises(MissingFileError, match=r"a_tl\.npy"):
        saver.load(model)
    saver.update(model, 1, 1, 1, 1)
    whole, curve = path.read_bytes(), path.with_name("a_tl.npy").read_bytes()
    for content in (b"", whole[:-30], curve, pickle.dumps({"weight": [[1.0]]})):
        path.write_bytes(content)
        with pytest.raises(FormatError, match="not a SaveManager's weights file"):
            saver.load(model)
    with path.open("wb") as file:
        np.savez(file, version=2)
    with pytest.raises(FormatError, match="version 2"):
        saver.load(model)


class Unsized(nn.Model):
    """Its weight has no shape until its first call."""

    def __init__(self):
        self.weight = dg.Tensor("weight").GlorotUniform()
        self.bias = dg.Tensor("bias", (3,)).Constant(0)

    def build(self, x):
        return dg.ops.fully_connected(x, self.weight, self.bias, num_output=3)


def test_a_weight_that_has_no_shape_yet_takes_the_saved_one(saver):
    trained, fresh = Unsized(), Unsized()
    trained(dg.Tensor("x", (2, 4)))
    saver.update(trained, 1, 1, 1, 1)
    saver.load(fresh)
    assert fresh.weight.shape == (3, 4)
    np.testing.assert_array_equal(fresh.weight.get_value(), trained.weight.get_value())


def test_a_weight_that_has_no_shape_yet_is_not_counted():
    for count in (train.total_param_num, train.model_size):
        with pytest.warns(UserWarning, match="not counted.*weight"):
            assert count(Unsized()) == 3
    with pytest.warns(UserWarning, match="not counted.*weight"):
        assert "Total Param Number: 3" in train.net_info(Unsized())
