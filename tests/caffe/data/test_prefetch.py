import gc
import subprocess
import sys
import threading

import numpy as np
import pytest

from dragonlite.caffe.data import Prefetcher
from dragonlite.caffe.data.place import Place
from dragonlite.errors import FormatError, NetError


class CountingSource:
    def __init__(self, fail_at=None):
        self.shapes = [(1,)]
        self.place = Place()
        self.fail_at = fail_at
        self.made = threading.Semaphore(0)
        self.closed = False

    def next_batch(self):
        if self.place.batch == self.fail_at:
            raise FormatError("bad record")
        self.made.release()
        return [np.array([self.place.batch + 1], np.float32)]

    def close(self):
        self.closed = True


@pytest.mark.parametrize("depth", [0, 1, 4])
def test_batches_keep_their_order(depth):
    prefetcher = Prefetcher(CountingSource(), depth)
    assert prefetcher.shapes == [(1,)]
    assert [prefetcher.next_batch()[0].item() for _ in range(50)] == list(range(1, 51))


def test_it_reads_ahead_by_its_depth_and_no_further():
    source = CountingSource()
    prefetcher = Prefetcher(source, 3)
    assert all(source.made.acquire(timeout=10) for _ in range(3))
    assert not source.made.acquire(timeout=0.05)
    prefetcher.close()


def test_an_error_comes_after_the_good_batches_and_stays_until_it_is_mended():
    source = CountingSource(fail_at=2)
    prefetcher = Prefetcher(source, 4)
    assert [prefetcher.next_batch()[0].item() for _ in range(2)] == [1, 2]
    for _ in range(2):
        with pytest.raises(FormatError, match="bad record"):
            prefetcher.next_batch()
    source.fail_at = None
    assert [prefetcher.next_batch()[0].item() for _ in range(6)] == [3, 4, 5, 6, 7, 8]


def test_setting_the_place_drops_what_was_read_ahead_and_any_error():
    prefetcher = Prefetcher(CountingSource(fail_at=1), 3)
    prefetcher.next_batch()
    with pytest.raises(FormatError, match="bad record"):
        prefetcher.next_batch()
    prefetcher.place = Place(batch=50)
    prefetcher.place = Place(batch=10, stride=4)
    assert [prefetcher.next_batch()[0].item() for _ in range(5)] == [11, 15, 19, 23, 27]
    assert prefetcher.place == Place(batch=30, stride=4)


def test_closing_closes_the_source():
    source = CountingSource()
    prefetcher = Prefetcher(source, 2)
    prefetcher.close()
    prefetcher.close()
    assert source.closed
    with pytest.raises(NetError, match="closed"):
        prefetcher.next_batch()


def test_dropping_it_closes_the_source():
    source = CountingSource()
    Prefetcher(source, 2).next_batch()
    assert source.closed


def test_dropping_it_after_an_error_closes_the_source():
    source = CountingSource(fail_at=0)
    with pytest.raises(FormatError):
        Prefetcher(source, 2).next_batch()
    gc.collect()
    assert source.closed


def test_a_stuck_source_does_not_keep_the_process_alive(pytestconfig):
    script = """
import threading, types
from dragonlite.caffe.data import prefetch
prefetch._STOP_SECONDS = 0.05
stuck = types.SimpleNamespace(shapes=[], place=prefetch.Place(), next_batch=threading.Event().wait)
kept = prefetch.Prefetcher(stuck, 2)
"""
    subprocess.run(
        [sys.executable, "-c", script], cwd=pytestconfig.rootpath, check=True, timeout=60
    )
