"""Steps, and nets that are dropped, leave nothing behind. .ci/slow/leaks runs many more."""

import gc
import os
import re
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

import dragonlite as dg
import dragonlite.caffe as caffe
from tests.support import runs
from tests.support.nets import SGD, layer

STEPS = int(os.environ.get("DRAGONLITE_TEST_STEPS", "400"))
NETS = int(os.environ.get("DRAGONLITE_TEST_NETS", "10"))
# What caches and the allocator may take, however long the run is.
SPARE_BLOCKS, SPARE_BYTES = 300, 4 << 20

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


class Usage(NamedTuple):
    python_blocks: int
    resident_bytes: int
    threads: int
    open_files: int


def usage():
    for _ in range(2):  # finalizers free more
        gc.collect()
    sys._clear_type_cache()
    resident = int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10
    threads, files = (len(os.listdir(f"/proc/self/{name}")) for name in ("task", "fd"))
    return Usage(sys.getallocatedblocks(), resident, threads, files)


def growth_over(work, count):
    before = usage()
    work(count)
    return Usage(*(new - old for new, old in zip(usage(), before, strict=True)))


def assert_no_growth(work, count, what):
    growth = growth_over(work, count)
    if growth.resident_bytes >= SPARE_BYTES:  # an allocator jumps now and then; a leak goes on
        growth = growth._replace(resident_bytes=growth_over(work, count).resident_bytes)
    print(f"\nGrowth over {count:,} {what}: {growth}")
    assert growth.python_blocks < SPARE_BLOCKS
    assert growth.resident_bytes < SPARE_BYTES
    assert growth.threads <= 0
    assert growth.open_files <= 0


@pytest.fixture(autouse=True)
def _run(tmp_path, monkeypatch):
    """With a prefetching thread, an open database, random state, tests and snapshots."""
    monkeypatch.chdir(tmp_path)
    runs.write_data(tmp_path)
    net = layer("Data", "", "data label", runs.SOURCES["Data"])
    Path("net.prototxt").write_text(net + runs.classifier("BatchNorm", "Dropout"))
    Path("solver.prototxt").write_text(
        f'net: "net.prototxt" {SGD} display: 10 test_iter: 1 test_interval: 50 snapshot: 200'
    )
    with dg.device_scope(runs.DEVICE):
        yield


def test_steps():
    solver = caffe.get_solver("solver.prototxt")
    solver.keep(last=1)

    def train(count):
        for _ in range(count // 100):
            solver.step(100)
            assert solver.net.blobs["hidden"].data.any()  # a look, which replays the pass

    train(400)
    assert_no_growth(train, STEPS, "steps")


def test_nets():
    def make_and_drop(count):
        for _ in range(count // 2):  # a solver has two
            solver = caffe.get_solver("solver.prototxt")
            solver.step(1)
            with pytest.raises(dg.Error):
                solver.net.copy_from("net.prototxt")

    make_and_drop(max(NETS // 10, 6))
    assert_no_growth(make_and_drop, NETS, "nets")
