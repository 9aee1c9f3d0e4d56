"""One net in several threads, its replicas, and forked children."""

import gc
import os
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose

import dragonlite as dg
from dragonlite import caffe, dnn
from dragonlite.backends.cpu.run.pool import pool
from tests.support.nets import conv, inputs, layer, make_net

TEXT = (
    inputs(x=(1, 4, 9, 9)) + conv("x", "h", 8, 3) + layer("ReLU", "h", "h") + conv("h", "y", 2, 1)
)


@pytest.fixture
def net(tmp_path):
    return make_net(tmp_path, TEXT, caffe.TEST)


def in_pycaffe(net, x):
    return net.forward(x=x)["y"]


def in_dnn(net, x):
    net.setInput(x)
    return net.forward()


@pytest.mark.filterwarnings("ignore:several threads")
@pytest.mark.parametrize("replicas", [False, True])
@pytest.mark.parametrize("ask", [in_pycaffe, in_dnn])
def test_each_request_gets_its_own_answer(net, tmp_path, rng, ask, replicas):
    requests = list(rng.standard_normal((200, 1, 4, 9, 9), np.float32))
    expected = [in_pycaffe(net, x).copy() for x in requests]
    if ask is in_dnn:
        net.save(tmp_path / "w")
        net = dnn.readNetFromCaffe(tmp_path / "net.prototxt", tmp_path / "w")
    own = threading.local()

    def serve(x):
        if not hasattr(own, "net"):
            own.net = net.replica() if replicas else net
        return ask(own.net, x).copy() if replicas else ask(own.net, x)

    with ThreadPoolExecutor(4) as threads:
        assert_allclose(list(threads.map(serve, requests)), expected, 1e-5, 1e-6)


def test_a_call_waits_for_another_threads_and_warns(net):
    entered, warned, events = threading.Event(), threading.Event(), []

    def linger(number):
        entered.set()
        warned.wait(10)
        events.append(number)

    net.after_forward(linger)
    thread = threading.Thread(target=net.forward)
    thread.start()
    entered.wait()
    with pytest.warns(UserWarning, match=r"net\.replica\(\)"):
        threading.Timer(0.05, warned.set).start()
        net.blobs["x"].reshape(1, 4, 5, 5)
    assert events == [0, 1, 2, 3]
    thread.join()


def test_a_replica_shares_the_weights_and_nothing_else(net):
    net.blobs["x"].reshape(2, 4, 5, 5)
    net.note = "mine"
    twin = net.replica()
    assert (twin.blobs["y"].shape, twin.note) == ((2, 2, 3, 3), "mine")
    net.params["y"][0].data[...], net.params["y"][1].data[...] = 0, 7
    assert (twin.forward()["y"] == 7).all() and not net.blobs["y"].data.any()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_child_runs_a_net_that_was_busy_in_its_parent(net):
    entered, forked, parent = threading.Event(), threading.Event(), os.getpid()
    net.after_forward(lambda _: os.getpid() == parent and (entered.set(), forked.wait(10)))
    thread = threading.Thread(target=net.forward)
    thread.start()
    entered.wait()
    if not (child := os.fork()):
        try:
            signal.alarm(20)
            net.forward()
            os._exit(0)
        finally:
            os._exit(1)
    forked.set()
    thread.join()
    assert os.waitpid(child, 0)[1] == 0


def test_a_dropped_net_gives_its_temporaries_back(tmp_path):
    net, workers = make_net(tmp_path, TEXT, caffe.TEST), pool(dg.get_num_threads())
    gc.collect()
    workers.give_back_arena(workers.arena(0, None).nbytes)
    net.forward()
    block = weakref.ref(workers.arena(0, None).host(write=False))
    del net
    assert block() is None
