"""A file whose checksum is right may still say anything. It must end in an `Error`, or work."""

import random
import struct

import numpy as np
import pytest

import dragonlite as dg
from dragonlite import ops
from dragonlite.core.archive import FUNCTION, read_archive, write_archive
from dragonlite.errors import FormatError, ShapeError
from dragonlite.graph.op import SAVED_OPERATORS
from tests.support.graphs import normal


class Saved:
    """A training step with most kinds of operator in it, and ways to damage its file."""

    def __init__(self, path):
        x, labels = dg.Tensor("x", (None, 2, None, None)), dg.Tensor("labels", (None,), "int64")
        w, rnn = dg.Tensor("w", (3, 2, 2, 2)).Normal(), dg.nn.RNN(3, 3)
        features = ops.max_pool(ops.conv2d(x, w), 2, 2)
        regions = ops.roi_align(features, dg.constant([[0.0, 0, 0, 2, 2]]), 2).sum()
        steps = ops.flatten(features, 2).transpose((2, 0, 1))
        scores = ops.dropout(rnn(steps)[1][0]) + regions
        loss, sgd = ops.softmax_cross_entropy(scores, labels), dg.updaters.SGD()
        sgd.append((w, dg.grad(loss, w)))
        products = ops.flatten(x, 2) @ ops.flatten(x, 2).transpose((0, 2, 1))
        dg.function([x, labels], [loss, products], updater=sgd).save(path)
        self.path, self._archive = path, read_archive(path, FUNCTION)
        self.arguments = normal(np.random.default_rng(0), 2, 2, 5, 6), [0, 2]

    def load_after(self, change):
        graph = FUNCTION.message()
        graph.CopyFrom(self._archive.message)
        names = [tensor.name for tensor in graph.tensors]
        del graph.tensors[:]
        change(graph)
        write_archive(self.path, FUNCTION, graph, zip(names, self._archive.values, strict=True))
        return dg.load_function(self.path)


@pytest.fixture
def saved(tmp_path):
    return Saved(tmp_path / "step")


def first(graph, op):
    return next(node for node in graph.nodes if node.op == op)


def put(message, field, value):
    if isinstance(field, int):
        message[field] = value
    else:
        setattr(message, field, value)


def setting(graph, op, name):
    return first(graph, op).attributes[name]


def window(graph, op, name):
    return setting(graph, op, "window").record_value.fields[name].list_value.items[0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda g: put(first(g, "conv"), "op", "os.system"), "no such operator"),
        (lambda g: put(first(g, "conv").inputs, 0, 10**6), "refers to node 1000000"),
        (lambda g: first(g, "conv").inputs.pop(), "cannot take 1 inputs"),
        (lambda g: first(g, "conv").attributes.pop("groups"), "needs the settings"),
        (lambda g: put(setting(g, "conv", "groups"), "string_value", "1"), "is str, not int"),
        (lambda g: put(window(g, "conv", "kernel"), "int_value", 1), "filters have shape"),
        (lambda g: put(window(g, "conv", "stride"), "int_value", 0), "a window with 0"),
        (
            lambda g: put(setting(g, "compare", "relation"), "string_value", "save"),
            "not a relation",
        ),
        (lambda g: put(setting(g, "cast", "dtype"), "dtype_value", "O"), "'O' is not a dtype"),
        (lambda g: put(g.requirements[0], "message", "{0.__class__}"), "wording"),
        (lambda g: put(g.nodes[2].spec, "dtype", "float64"), "dtypes"),
        (lambda g: g.inputs.pop(), "inputs are not the leaves"),
        (lambda g: put(first(g, "scan").scan, "sequences", 9), "its body"),
        (lambda g: put(g.updater, "kind", "Updater"), "no updater 'Updater'"),
        (lambda g: g.updater.weights[0].history.pop(), "history does not fit"),
        (lambda g: [g.sizes.add(kind=4, operands=[{"size": n}] * 2) for n in range(999)], "large"),
    ],
)
def test_the_error_names_the_file_and_the_fault(change, message, saved):
    with pytest.raises(FormatError, match=f"step' is damaged: .*{message}"):
        saved.load_after(change)


def test_sizes_are_checked_even_if_the_file_lists_no_requirement(saved, backend):
    def strided_with_no_requirements(graph):
        for node in graph.nodes:
            del node.requirements[:]
        window(graph, "conv_filter_grad", "stride").int_value = 2

    with pytest.raises(ShapeError, match="ConvFilterGrad needs shape"):
        saved.load_after(strided_with_no_requirements)(*saved.arguments)


def test_regions_stay_inside_the_images_whatever_the_file_says(saved, compiled):
    def in_a_far_image(graph):
        images = graph.nodes[first(graph, "bin_sum").inputs[1]]
        images.CopyFrom(first(graph, "full"))
        del images.requirements[:]
        images.attributes["value"].int_value = 2**40
        images.attributes["dtype"].dtype_value = "int64"
        images.attributes["shape"].list_value.Clear()
        images.attributes["shape"].list_value.items.add(int_value=1)

    one_image = saved.arguments[0][:1], [0]
    expected = saved.load_after(lambda graph: None)(*one_image)[0]
    assert saved.load_after(in_a_far_image)(*one_image)[0] == expected


def numbers_in(message):
    """(container, key) for each whole number in a message, at any depth."""
    for field, value in message.ListFields():
        if field.message_type and field.message_type.GetOptions().map_entry:
            parts = [value[key] for key in sorted(value)]
        elif field.message_type:
            parts = [value] if hasattr(value, "ListFields") else value
        else:
            if type(value) is int and not field.enum_type:
                yield message, field.name
            elif not isinstance(value, str | float | int):
                yield from ((value, index) for index in range(len(value)))
            continue
        for part in parts:
            yield from numbers_in(part)


def damage(graph, draw):
    if draw.random() < 0.2:
        draw.choice(graph.nodes).op = draw.choice(sorted(SAVED_OPERATORS))
        return
    part = graph if draw.random() < 0.2 else draw.choice(graph.nodes)
    container, key = draw.choice(list(numbers_in(part)))
    old = container[key] if isinstance(key, int) else getattr(container, key)
    put(container, key, abs(old + draw.choice([-2, -1, 1, 2, 7])))


def test_random_damage(saved, reference):
    draw, refused = random.Random(0), 0
    for _ in range(80):
        try:
            saved.load_after(lambda graph: damage(graph, draw))(*saved.arguments)
        except dg.Error:
            refused += 1
    assert 20 < refused < 80


def test_other_files_and_newer_versions(saved, workspace):
    good = saved.path.read_bytes()
    saved.path.write_bytes(good[:16] + struct.pack("<I", FUNCTION.version + 1) + good[20:])
    with pytest.raises(FormatError, match=r"reads only up to version \d\n.*upgrade DragonLite"):
        dg.load_function(saved.path)
    saved.path.write_bytes(good[: len(good) // 2])
    with pytest.raises(FormatError, match="cut short"):
        dg.load_function(saved.path)
    workspace.save(saved.path)
    with pytest.raises(FormatError, match=r"but a saved workspace\n.*Workspace\.restore"):
        dg.load_function(saved.path)
