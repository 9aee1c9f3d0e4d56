"""A loaded function gives what the saved one would have given next."""

import numpy as np
import pytest

import dragonlite as dg
from dragonlite import ops
from dragonlite.core.sizes import symbol
from dragonlite.errors import BadIndexError, GraphError, NonFiniteError, ShapeError
from tests.ops.test_operator_table import CASES, SIZES, built, varying
from tests.support import layer_cases
from tests.support.graphs import normal
from tests.support.hooks import hook
from tests.support.nets import LENET, make_net


@pytest.fixture
def reloaded(tmp_path):
    def through_a_file(function):
        function.save(tmp_path / "function")
        return dg.load_function(tmp_path / "function")

    return through_a_file


def assert_same(actual, expected):
    for a, b in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(a, b, strict=True)


@pytest.mark.parametrize("name", CASES)
def test_every_operator_and_its_gradients(name, reloaded, rng, reference):
    entry = CASES[name]
    inputs, y = built(entry, "float32", {size: symbol(size) for size in SIZES})
    outputs = latest = [y]
    for _ in range(entry.order):
        latest = dg.grad(sum((r * r).sum() for r in latest), varying(entry, inputs))
        outputs = outputs + latest
    run = dg.function(inputs, outputs)
    if name.split()[0] == "python_operator":
        with pytest.raises(GraphError, match="is Python code"):
            reloaded(run)
    else:
        arrays = [x.draw(rng, SIZES, "float32") for x in entry.inputs]
        assert_same(reloaded(run)(*arrays), run(*arrays))


@pytest.mark.parametrize("name", layer_cases.CASES)
def test_every_layer_and_its_gradient(name, reloaded, tmp_path, reference):
    case = layer_cases.CASES[name]
    net = make_net(tmp_path, case.text)
    case.feed(net)
    tops = [net.blobs[top].tensor for top in net.outputs]
    bottoms = [net.blobs[bottom].tensor for bottom in case.varied]
    cost = sum((x * x).sum() for x in tops + bottoms)
    inputs = [net.blobs[blob].tensor for blob in case.given]
    run = dg.function(inputs, tops + dg.grad(cost, bottoms))
    arrays = [x.get_value() for x in inputs]
    try:
        loaded = reloaded(run)
    except GraphError as error:
        assert "is Python code" in error.message
        assert error.origin.layer_type == "Filter"
    else:
        assert_same(loaded(*arrays), run(*arrays))


def convnet_step(updater):
    x, labels = dg.Tensor("x"), dg.Tensor("labels", dtype="int64")
    model = dg.nn.Sequential(dg.nn.Conv2d(2, 4, 3, name="conv"), dg.nn.BatchNorm(4, name="bn"))
    w, seen = dg.Tensor("w").set_value(np.eye(4, 3)), dg.shared(0, "seen")
    hidden = ops.dropout(ops.max_pool(ops.relu(model(x)), 2, 2)).mean((2, 3))
    loss = ops.softmax_cross_entropy(hidden @ w, labels)
    weights = [*model.parameters().values(), w]
    for number, pair in enumerate(zip(weights, dg.grad(loss, weights), strict=True)):
        updater.append(pair, lr_mult=1 + number, decay_mult=number % 2)
    return dg.function([x, labels], [loss, seen], updater=updater, updates={seen: seen + 1})


def batch(rng, count, height, width):
    return normal(rng, count, 2, height, width), rng.integers(3, size=count)


def test_a_training_step_continues_exactly_and_on_other_sizes(backend, reloaded, rng):
    step = convnet_step(dg.updaters.Adam(0.01, beta1=0.8, weight_decay=0.1, clip_gradient=0.5))
    for _ in range(2):
        step(*batch(rng, 4, 6, 6))
    loaded = reloaded(reloaded(step))
    for sizes in [(4, 6, 6), (3, 9, 5), (4, 6, 6)]:
        step.updater.base_lr = loaded.updater.base_lr = loaded.updater.base_lr / 2
        arguments = batch(rng, *sizes)
        assert_same(loaded(*arguments), step(*arguments))
    assert set(loaded.workspace) == set(step.workspace)
    names = [name for name in step.workspace if name not in ("x", "labels")]
    assert_same(map(loaded.workspace.fetch, names), map(step.workspace.fetch, names))
    assert (loaded.updater.iteration, loaded.workspace.fetch("seen")) == (5, 5)


@pytest.mark.parametrize("kind", [name for name in dg.updaters.__all__ if name != "Updater"])
def test_every_updater_keeps_its_history(kind, reloaded, reference):
    w, updater = dg.shared([1.0, -2.0], "w"), getattr(dg.updaters, kind)(0.1, regularization="L1")
    updater.append((w, dg.grad(w**4, w)))
    step = dg.function(updater=updater)
    step()
    loaded = reloaded(step)
    assert [loaded(), loaded(), step(), step()] == [None] * 4
    assert_same(loaded.workspace.fetch("w"), w.get_value())
    assert type(loaded.updater) is type(updater)


def test_errors_still_name_the_line_and_stop_the_update(reloaded, rng, reference):
    step = convnet_step(dg.updaters.SGD())
    images, labels = batch(rng, 2, 5, 5)
    step(images, labels)
    loaded = reloaded(step)
    for arguments, kind, message in [
        ((images[:, :, :2], labels), ShapeError, "kernel of size .* does not fit"),
        ((images, labels[:1]), ShapeError, "need 2 labels"),
        ((images, [0, 3]), BadIndexError, "label 3"),
    ]:
        with pytest.raises(kind, match=rf"test_round_trips\.py:\d+: .*{message}"):
            loaded(*arguments)
    loaded.workspace.feed("w", np.full((4, 3), np.inf))
    with pytest.raises(NonFiniteError):
        loaded(images, labels)
    assert loaded.updater.iteration == 1


@pytest.mark.parametrize("kind", [dg.nn.LSTM, dg.nn.GRU])
def test_a_recurrent_step_with_no_call_before(kind, backend, reloaded, rng):
    x, rnn = dg.Tensor("x", (None, None, 3)), kind(3, 4, 2, bidirectional=kind is dg.nn.GRU)
    cost, sgd = (rnn(x)[0] ** 2).mean(), dg.updaters.SGD(0.5)
    sgd.append((rnn.weights, dg.grad(cost, rnn.weights)))
    step = dg.function(x, cost, updater=sgd)
    loaded = reloaded(step)
    for sequence in (normal(rng, 5, 2, 3), normal(rng, 2, 3, 3), normal(rng, 1, 1, 3)):
        assert loaded(sequence) == step(sequence)


def test_sizes_that_depend_on_values_and_regions(compiled, reloaded, rng):
    x, rois = dg.Tensor("x", (None, 2, None, None)), dg.Tensor("rois", (None, 5))
    pooled = ops.roi_align(x, rois, 2)
    run = dg.function([x, rois], [pooled[pooled > 0], dg.grad(pooled, x)])
    arguments = normal(rng, 2, 2, 6, 7), [[1, 0, 1, 9, 4], [0, 2, 2, 3, 5]]
    assert_same(reloaded(run)(*arguments), run(*arguments))


def test_a_net_can_be_loaded_into_a_workspace(tmp_path, workspace, rng, reference):
    net = make_net(tmp_path, LENET)
    run = dg.function(net.blobs["data"].tensor, net.blobs["ip2"].tensor)
    run.save(tmp_path / "lenet")
    loaded, images = dg.load_function(tmp_path / "lenet", workspace), normal(rng, 7, 1, 12, 12)
    assert_same(loaded(images), run(images))
    assert_same(workspace.fetch("conv1/param:0"), net.params["conv1"][0].data)
    with pytest.raises(ShapeError, match=r"net\.prototxt:\d+: layer 'ip1'"):
        loaded(normal(rng, 1, 1, 20, 20))


def test_a_new_seed_reaches_a_loaded_function(reloaded, reference):
    x = dg.Tensor("x", (None,))
    loaded, draws = reloaded(dg.function(x, ops.dropout(x))), []
    for _ in range(2):
        dg.set_random_seed(1)
        draws.append(loaded(np.ones(64)))
    assert_same(*draws)


def test_what_cannot_be_saved_is_named(tmp_path, reference):
    class Sign(dg.updaters.SGD):
        pass

    def twice(array):
        return array * 2

    x, w, hooked = dg.Tensor("x", (2, 3)), dg.shared([1.0], "w"), dg.nn.RNNCell(3, 2)
    hook("forward", print).register(hooked)
    own = Sign()
    own.append((w, w * 2))
    for function, message in [
        (dg.function(x, ops.python_operator(twice)(x)), r"trips\.py:\d+: .*Python operator twice"),
        (dg.function(x, hooked(x)), r"hook \w+ is Python code"),
        (dg.function(updater=own), "updater Sign is Python code"),
        (
            dg.function(dg.Tensor("free"), w),
            "shape of tensor 'free' is not known.*\n.*call it once",
        ),
    ]:
        with pytest.raises(GraphError, match=message):
            function.save(tmp_path / "function")
    assert not list(tmp_path.iterdir())
