"""A scripted run goes on from a checkpoint, to the same bits."""

import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import dragonlite as dg
from dragonlite import nn

RUN = """
import os, sys
import numpy as np
import dragonlite as dg
from dragonlite import nn, ops, schedules

path, steps = sys.argv[1], int(sys.argv[2])
dg.set_random_seed(1)
rng = np.random.default_rng(0)
batcher = dg.train.Batcher(rng.normal(size=(50, 4)), rng.integers(0, 3, 50), 8, shuffle=True)
first = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm(8), nn.Dropout(0.2))
second, plateau = nn.Linear(8, 3), schedules.Plateau(0.9, 1)
x, y = dg.Tensor("x", (None, 4)), dg.Tensor("y", (None,), "int64")
loss = ops.softmax_cross_entropy(second(first(x)), y)
adam = dg.updaters.Adam(0.01, schedule=schedules.WarmUp(3, plateau), accumulate=2, average=0.9)
sgd = dg.updaters.SGD(0.01)
step = dg.function([x, y], loss, updater=[adam.minimize(loss, first), sgd.minimize(loss, second)])
parts = first, second, adam, sgd, batcher, rng
losses = dg.load_checkpoint(path, *parts)["losses"] if os.path.exists(path) else []
while len(losses) < steps:
    rows, labels = batcher.next()
    losses.append(float(step(rows + rng.normal(), labels)))
    plateau.observe(losses[-1])
    with adam.averaged():
        averages = first.state_dict()
    dg.save_checkpoint(path, *parts, losses=losses, averages=averages)
    print(flush=True)
"""


@pytest.mark.parametrize("kills", [1, pytest.param(30, marks=pytest.mark.slow)])
def test_kills_change_no_bit(kills, tmp_path, rng):
    def command(name):
        return [sys.executable, "-c", RUN, tmp_path / name, str(20 * kills)]

    subprocess.run(command("calm"), check=True, stdout=subprocess.DEVNULL)
    for _ in range(kills):
        with subprocess.Popen(command("killed"), stdout=subprocess.PIPE) as process:
            for _ in range(3):
                assert process.stdout.readline()
            time.sleep(rng.uniform(0, 0.003))  # most of a step's time is its save
            process.kill()
    subprocess.run(command("killed"), check=True, stdout=subprocess.DEVNULL)
    np.testing.assert_equal(*(dg.load_checkpoint(tmp_path / name) for name in ("killed", "calm")))
    assert sorted(x.name for x in tmp_path.iterdir()) == ["calm", "killed"]


def test_own_values_come_back_as_they_were(tmp_path):
    values = {"a": (1, [2.5, None]), "b": {3: "é", "x": np.arange(3)}, "c": np.float32(np.inf)}
    dg.save_checkpoint(tmp_path / "saved", **values, path=2**70)
    assert repr(dg.load_checkpoint(tmp_path / "saved")) == repr(values | {"path": 2**70})
    with pytest.raises(dg.Error, match="'odd'"):
        dg.save_checkpoint(tmp_path / "saved", odd=print)


def test_what_does_not_fit_changes_nothing(tmp_path):
    dg.save_checkpoint(tmp_path / "saved", nn.Linear(2, 2), nn.Linear(2, 3))
    model = nn.Linear(2, 2)
    before = model.state_dict()
    with pytest.raises(dg.Error, match=r"holds \(Linear, Linear\), not \(Linear\)"):
        dg.load_checkpoint(tmp_path / "saved", model)
    with pytest.raises(dg.Error, match="misshapen"):
        dg.load_checkpoint(tmp_path / "saved", model, nn.Linear(2, 4))
    np.testing.assert_equal(model.state_dict(), before)


def test_a_file_of_version_1_opens():
    model, adam = nn.Linear(2, 1), dg.updaters.Adam()
    values = dg.load_checkpoint(Path(__file__).parent / "checkpoint_1", model, adam)
    assert (values, adam.base_lr) == ({"epoch": 3}, 0.5)
    assert model.weight.get_value().tolist() == [[1, 2]]
