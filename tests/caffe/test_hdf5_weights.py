"""Weights and solver states in HDF5, against h5py."""

import h5py
import numpy as np
import pytest

from dragonlite.errors import Error
from tests.support.nets import SGD, dense, inputs, make_net, make_solver, weights

SHARED = 'param { name: "w" }'
NET = inputs(x=(1, 2)) + dense("x", "a/b", 2, outside=SHARED) + dense("a/b", "c", 2, outside=SHARED)


def test_a_shared_parameter_is_stored_once(tmp_path):
    net, other = make_net(tmp_path, NET), make_net(tmp_path, NET)
    net.save_hdf5(tmp_path / "w.h5")
    with h5py.File(tmp_path / "w.h5") as file:
        assert (list(file["data/a/b"]), list(file["data/c"])) == (["0", "1"], ["1"])
        np.testing.assert_array_equal(file["data/a/b/0"], net.params["c"][0].data)
    assert not np.array_equal(weights(other), weights(net))
    other.copy_from(tmp_path / "w.h5")
    np.testing.assert_array_equal(weights(other), weights(net))


@pytest.mark.parametrize(
    ("datasets", "fact"),
    [
        ({"data/c/1": np.ones(3)}, r"layer 'c'.*shape \(2,\), but \(3,\)"),
        ({"data/c/1": "text"}, "not an array of numbers"),
        ({"model_weights/c": np.ones(2)}, "does not hold weights"),
    ],
)
def test_a_bad_file_changes_nothing(tmp_path, datasets, fact):
    with h5py.File(tmp_path / "w.h5", "w") as file:
        file.update(datasets)
    net = make_net(tmp_path, NET)
    before = weights(net)
    with pytest.raises(Error, match=fact):
        net.load_hdf5(tmp_path / "w.h5")
    np.testing.assert_array_equal(weights(net), before)


def test_training_resumes_from_hdf5(tmp_path, reference):
    settings = f'{SGD} snapshot_format: HDF5 snapshot_prefix: "{(tmp_path / "s").as_posix()}"'
    unbroken, resumed = (make_solver(tmp_path, settings=settings) for _ in range(2))
    unbroken.step(2)
    unbroken.snapshot()
    resumed.restore(tmp_path / "s_iter_2.solverstate.h5")
    for solver in (unbroken, resumed):
        solver.step(2)
    assert resumed.iter == 4
    np.testing.assert_array_equal(weights(resumed.net), weights(unbroken.net))
