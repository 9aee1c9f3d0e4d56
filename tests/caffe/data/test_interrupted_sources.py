"""After Ctrl-C at any line of `next_batch`, a source gives the batch at its place."""

import contextlib
import itertools
import threading
import time
from pathlib import Path

import h5py
import numpy as np
import pytest

from dragonlite.caffe.data import Hdf5Source, MemorySource, Prefetcher
from dragonlite.caffe.data.place import Place
from dragonlite.errors import FormatError
from dragonlite.proto import caffe_pb2
from tests.support.interrupts import interrupted

# Python reports, and drops, an interrupt that falls in the callback of a weak reference.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


class Numbers:
    """Each batch holds its own number."""

    def __init__(self, seconds=0):
        self.shapes, self.place = [(1,)], Place()
        self.seconds, self.broken = seconds, False

    def next_batch(self):
        time.sleep(self.seconds)
        if self.broken:
            raise FormatError("bad record")
        return [np.float32([self.place.batch])]

    def close(self):
        pass


def without_hanging(action):
    results = []
    thread = threading.Thread(target=lambda: results.append(action()), daemon=True)
    thread.start()
    thread.join(20)
    assert results, "the call failed, or still waits"
    return results[0]


def assert_goes_on(prefetcher):
    first = prefetcher.place.batch
    numbers = without_hanging(lambda: [prefetcher.next_batch()[0].item() for _ in range(4)])
    assert numbers == list(range(first, first + 4))


@pytest.mark.parametrize("depth", [1, 3])
@pytest.mark.parametrize("seconds", [0, 0.003], ids=["ready", "awaited"])
def test_a_prefetcher(depth, seconds):
    prefetcher = Prefetcher(Numbers(seconds), depth)
    for line in itertools.count():
        before = prefetcher.place
        stopped = interrupted(prefetcher.next_batch, line)
        assert prefetcher.place in (before, before.following())
        assert_goes_on(prefetcher)
        if not stopped:
            break


def test_a_prefetcher_that_is_reporting_an_error():
    def fail_twice():
        for _ in range(2):
            with contextlib.suppress(FormatError):
                prefetcher.next_batch()

    for line in itertools.count():
        source = Numbers()
        source.broken = True
        prefetcher = Prefetcher(source, 2)
        stopped = interrupted(fail_twice, line)
        with pytest.raises(FormatError):
            prefetcher.next_batch()
        source.broken = False
        assert prefetcher.place == Place()
        assert_goes_on(prefetcher)
        prefetcher.close()
        if not stopped:
            break


def test_a_prefetcher_whose_place_is_being_set():
    def move():
        prefetcher.place = target

    prefetcher = Prefetcher(Numbers(), 2)
    for line in itertools.count():
        before, target = prefetcher.place, Place(batch=100 * (line + 1))
        stopped = interrupted(move, line)
        assert prefetcher.place in (before, target)
        assert_goes_on(prefetcher)
        if not stopped:
            break


def memory_source():
    sizes = {"batch_size": 2, "channels": 1, "height": 1, "width": 1}
    source = MemorySource(caffe_pb2.LayerParameter(top=["x", "y"], memory_data_param=sizes))
    values = np.arange(6, dtype=np.float32)
    source.reset(values.reshape(6, 1, 1, 1), values)
    return source


def hdf5_source():
    """Its first batch goes on into a file that it has not opened yet."""
    settings = {"source": "list.txt", "batch_size": 4, "shuffle": True}
    layer = caffe_pb2.LayerParameter(top=["x"], hdf5_data_param=settings)
    return Hdf5Source(layer, np.random.default_rng(0))


@pytest.mark.parametrize("make", [memory_source, hdf5_source])
def test_a_source_that_reads_in_the_callers_thread(make, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, start in (("a.h5", 0), ("b.h5", 3)):
        with h5py.File(name, "w") as file:
            file["x"] = np.arange(start, start + 3)
    Path("list.txt").write_text("a.h5\nb.h5\n")
    undisturbed = make()
    expected = [undisturbed.next_batch()[0].tolist() for _ in range(3)]
    for line in itertools.count():
        source = make()
        stopped = interrupted(source.next_batch, line)
        first = source.place.batch
        assert [source.next_batch()[0].tolist() for _ in range(2)] == expected[first : first + 2]
        if not stopped:
            break
