"""Which fork a net is read as."""

import contextlib
import sys

import numpy as np
import pytest

import dragonlite as dg
import dragonlite.caffe as caffe
from dragonlite.caffe.formats.dialects import index
from tests.support.docs import code_blocks
from tests.support.nets import conv, inputs, layer, make_net

X = inputs(x=(1, 3, 4, 4))
PRIORS = layer("PriorBox", "x x", "y", "prior_box_param { min_size: 32 }")


def boxes_in_a_cell(net):
    return net.blobs["y"].shape[2] // (4 * 16)


def test_fields_and_neighbours_are_evidence(tmp_path):
    assert boxes_in_a_cell(make_net(tmp_path, X + PRIORS + conv("x", "loc", 4, 1))) == 1
    assert boxes_in_a_cell(make_net(tmp_path, X + PRIORS + conv("x", "loc", 64, 1))) == 16
    text = X + layer("Normalize", "x", "y") + layer("Flip", "y", "z")
    assert not make_net(tmp_path, text).params  # happynear's has no scale, and SSD's has


def test_the_user_overrides_the_evidence(tmp_path, monkeypatch):
    (path := tmp_path / "net.prototxt").write_text(X + PRIORS)
    assert boxes_in_a_cell(caffe.Net(path, caffe.TEST, fork="faceboxes")) == 16
    monkeypatch.setenv("DRAGONLITE_FORK", "textboxes")
    assert boxes_in_a_cell(caffe.Net(path, caffe.TEST)) == 2
    assert boxes_in_a_cell(caffe.Net(path, caffe.TEST, fork="ssd")) == 1
    with pytest.raises(dg.Error, match="did you mean 'faceboxes'"):
        caffe.Net(path, caffe.TEST, fork="facebox")


def test_two_forks_that_fit_are_both_named(tmp_path):
    with pytest.warns(UserWarning, match="(?s)'ssd'.*'happynear'.*fork="):
        make_net(tmp_path, X + layer("Normalize", "x", "y"))


def test_weights_that_contradict_the_choice(tmp_path):
    text = X + layer("PriorBox", "x x", "y", "prior_box_param { min_size: 2 }")
    normalize = layer("Normalize", "x", "n", "norm_param {}")
    make_net(
        tmp_path, X + layer("Flip", "x", "f") + layer("Normalize", "x", "n") + conv("x", "c", 1, 1)
    ).save(tmp_path / "w")
    with (
        pytest.warns(UserWarning, match="(?s)'ssd'.*Flip from the fork 'happynear'"),
        contextlib.suppress(dg.Error),
    ):
        make_net(tmp_path, text + normalize + conv("x", "c", 1, 1)).copy_from(tmp_path / "w")


def test_a_fork_from_another_package(tmp_path, monkeypatch):
    """The files are those of docs/forks.md."""
    description, layers, *_ = code_blocks("forks.md", "## Adding a fork", "python")
    (tmp_path / "my_fork").mkdir()
    (tmp_path / "my_fork/__init__.py").write_text(description)
    (tmp_path / "my_fork/layers.py").write_text(layers)
    (info := tmp_path / "my_fork-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: my_fork\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[dragonlite.forks]\nmine = my_fork:FORK\n")
    monkeypatch.syspath_prepend(tmp_path)
    index.installed.cache_clear()
    try:
        text = X + layer("Shrink", "x", "h", "shrink_param { by: 2 }") + layer("TanH", "h", "y")
        x = np.full((1, 3, 4, 4), 5)
        assert make_net(tmp_path, text).forward(x=x)["y"] == pytest.approx(np.full(x.shape, 1))
        plain = make_net(tmp_path, X + layer("TanH", "x", "y"))
        assert plain.forward(x=x / 5)["y"].max() == pytest.approx(np.tanh(1))
    finally:
        index.installed.cache_clear()
        for name in "my_fork", "my_fork.layers":
            sys.modules.pop(name, None)
