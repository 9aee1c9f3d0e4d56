"""Convolutions of any geometry, and checking an operator's passes against the reference."""

import numpy as np
from hypothesis import strategies as st

import dragonlite as dg
from dragonlite import ops
from dragonlite.core.sizes import symbol
from tests.support.graphs import Graph, leaf, normal, plan_of


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def check_all_passes(backend, build, inputs, shape_sets, tolerance=2e-5):
    """Compare a result and its gradients with the reference. Returns the kernels' kinds."""
    rng, y = np.random.default_rng(0), build(*inputs)
    dy = leaf(*y.shape)
    outputs = [y, *dg.grad(y * dy, inputs)]
    forward, graph = Graph(inputs, [y]), Graph([*inputs, dy], outputs)
    for shapes in shape_sets:
        arrays = [normal(rng, *shape) for shape in shapes]
        shape = forward.executable.sizes_for(tuple(map(tuple, shapes))).shape(y.shape)
        graph.check(backend, *arrays, normal(rng, *shape), tolerance=tolerance)
    groups = plan_of([*inputs, dy], outputs, backend).groups
    return {type(node.op).__name__ for group in groups for node in group.nodes}


def images(channels, first, symbolic=True):
    batch, height, width = (symbol("size", n) if symbolic else n for n in first)
    return leaf(batch, channels, height, width)


def check_convolution(backend, filters, sizes, symbolic=True, tolerance=2e-5, **options):
    channels = filters[1] * options.get("group", 1)
    return check_all_passes(
        backend,
        lambda x, w: ops.conv2d(x, w, **options),
        [images(channels, sizes[0], symbolic), leaf(*filters)],
        [[(n, channels, h, w), filters] for n, h, w in sizes[: None if symbolic else 1]],
        tolerance,
    )


@st.composite
def convolutions(draw, widths, reach):
    kernel, pad, dilation = draw(pairs(1, 5)), draw(pairs(0, 3)), draw(pairs(1, 2))
    group = draw(st.sampled_from([1, 1, 2, 3]))
    least = [max((k - 1) * d + 1 - 2 * p, 1) for k, d, p in zip(kernel, dilation, pad, strict=True)]
    extra = draw(pairs(0, 1) | pairs(0, reach))  # outputs of one pixel come often
    return {
        "filters": (group * draw(widths), draw(widths), *kernel),
        "sizes": [
            (draw(st.sampled_from([2, 2, 1])), least[0] + extra[0], least[1] + extra[1]),
            (1, *least),
            (0, *least),
        ],
        "symbolic": draw(st.booleans()),
        "stride": draw(pairs(1, 3)),
        "pad": pad,
        "dilation": dilation,
        "group": group,
    }
