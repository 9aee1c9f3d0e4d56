"""What keeps a tensor's memory alive, and what does not. Python's collector is off throughout."""

import copy
import gc
import weakref

import pytest

import dragonlite as dg
import dragonlite.caffe as caffe
from dragonlite import ops
from dragonlite.compiler.rewrite import rewrite
from dragonlite.compiler.simplify import EXPANSIONS
from dragonlite.errors import GraphError
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.walk import ancestors
from dragonlite.graph.workspace import OwnedWorkspace
from tests.support.nets import LENET, SGD, layer, make_net, make_solver
from tests.support.python_layers import python


@pytest.fixture(autouse=True)
def _no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def weight_in(workspace, name="w"):
    with workspace.as_default():
        return dg.Tensor(name, (3,)).Constant(2)


def test_a_scripted_tensor_keeps_its_workspace_alive():
    y = weight_in(dg.Workspace("scripted")) * 2
    gc.collect()
    assert y.workspace.fetch("w").tolist() == [2, 2, 2]


def test_an_owned_workspace_and_its_gradients_are_freed_at_once():
    workspace = OwnedWorkspace()
    w = weight_in(workspace)
    cost = ops.exp(w.sum())  # its gradient reads the cost itself
    dg.grad(cost, w)
    assert (cost.workspace, cost.gradients) == (workspace, (workspace["w_grad"],))
    watched = [weakref.ref(x) for x in (workspace, w.storage, cost, workspace["w_grad"])]
    del workspace, w, cost
    assert [reference() for reference in watched] == [None] * 4


def test_a_tensor_outlives_its_owned_workspace(reference):
    workspace = OwnedWorkspace()
    w = weight_in(workspace)
    with workspace.as_default():
        later = dg.Tensor.Ref("later")
    del workspace
    assert (w.workspace, w.name, dg.function([], w.sum())()) == (None, "w", 6)
    with pytest.raises(GraphError, match="the workspace of tensor 'later' no longer exists"):
        later.get_value()


def test_a_gradient_that_only_its_workspace_holds_is_still_computed(workspace, reference):
    w = weight_in(workspace)
    cost = (w * w).sum()
    dg.grad(cost, w)
    dg.function([], cost)()
    assert workspace.fetch("w_grad").tolist() == [4, 4, 4]


def test_a_computed_tensor_is_in_the_workspace_of_its_first_input_that_has_one():
    first, second = dg.Workspace(), dg.Workspace()
    a, b = weight_in(first), weight_in(second)
    assert (ops.fill((3,)) + a * b).workspace is first
    assert (b + (a + b)).workspace is second
    assert ops.fill((3,)).workspace is None


def test_a_rebuilt_graph_holds_nothing_of_the_users():
    workspace = OwnedWorkspace()
    w = weight_in(workspace)
    gradient = dg.grad(ops.softmax(w, 0).max(), w)
    rebuilt = ancestors(rewrite([gradient], EXPANSIONS, {w: Tensor.leaf(w.shape, w.dtype)}))
    watched = [weakref.ref(x) for x in (workspace, w, w.storage, gradient)]
    del workspace, w, gradient
    assert [reference() for reference in watched] == [None] * 4
    assert {(x.stated_name, x.storage, x.workspace) for x in rebuilt} == {("", None, None)}


def test_assigning_to_one_tensor_leaves_the_others_alone(workspace):
    w = weight_in(workspace)
    y, z, twin = w + 1, w + 2, copy.deepcopy(w)
    y.name, y.trainable, twin.lr_mult = "y", False, 3
    assert (z.stated_name, z.trainable, w.lr_mult, twin.name) == ("", True, None, "w_1")


def storages_of(net):
    blobs = [*net.blobs.values(), *(blob for blobs in net.params.values() for blob in blobs)]
    return [storage for blob in blobs for storage in (blob.data_storage, blob.diff_storage)]


RELAYED = LENET.replace('bottom: "pool1"', 'bottom: "relayed"').replace(
    'layer { name: "conv2"',
    layer("BatchNorm", "pool1", "normal")
    + layer("Dropout", "normal", "normal")
    + python("Relay", "normal", "relayed")
    + 'layer { name: "conv2"',
)


@pytest.mark.usefixtures("python_layers")
@pytest.mark.parametrize("text", [LENET, RELAYED], ids=["fused", "cut"])
def test_a_solver_that_has_trained_and_tested_is_freed_at_once(text, tmp_path, backend):
    solver = make_solver(tmp_path, text, f"{SGD} test_iter: 1 test_interval: 2")
    solver.step(3)
    solver.net.forward(end="ip1")
    solver.net.backward(start="ip1")
    assert (
        solver.net.blobs["conv1"].diff.shape == solver.net.blobs["conv1"].tensor.get_value().shape
    )
    held = [*storages_of(solver.net), *storages_of(solver.test_nets[0]), *solver._history()]
    watched = [weakref.ref(x) for x in (solver, solver.net, *held)]
    del solver, held
    assert not [x for reference in watched if (x := reference()) is not None]


def test_a_blob_that_was_fused_away_can_be_read_after_its_net_is_gone(tmp_path, backend):
    net = make_net(tmp_path, LENET, caffe.TEST)
    net.params["conv1"][1].data[...] = 3
    net.forward()
    blob, watched = net.blobs["pool1"], weakref.ref(net)
    del net
    assert watched() is None
    assert (blob.data == 3).all()
