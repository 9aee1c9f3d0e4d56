"""`device_query --check`: small computations on a GPU, against the NumPy reference."""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import numpy as np

import dragonlite as dg
from dragonlite import ops
from dragonlite.backends.cuda.backend import CudaBackend
from dragonlite.core.memory import Array
from dragonlite.errors import BadIndexError, DeviceError, FallbackWarning
from dragonlite.graph.scopes import Device
from dragonlite.graph.tensor import Tensor
from dragonlite.runtime.devices import backend_for

Case = Callable[[], Sequence[Array]]

# As shares of the largest value. Winograd and FFT engines lose digits even in float32.
_TOLERANCES = {"float32": 1e-3, "tf32": 2e-2, "float16": 2e-2, "bfloat16": 5e-2}
# Enough for both graphs of a training step to be captured and replayed.
_STEPS = 10


def _with_gradients(formula: Callable[..., Tensor], *shapes: tuple[int, ...]) -> list[Array]:
    inputs = [Tensor(shape=shape).Normal() for shape in shapes]
    y = formula(*inputs)
    return list(dg.function([], [y, *dg.grad((y * y).sum(), inputs)])())


def _bias_and_relu() -> list[Array]:
    x, w, bias = (Tensor(shape=shape).Normal() for shape in ((2, 8, 9, 9), (8, 8, 3, 3), (8,)))
    return [dg.function([], ops.avg_pool(ops.relu(ops.conv(x, w, bias)), 2))()]


def _training() -> list[Array]:
    """Ten steps of a small net. One batch has a bad label, which must leave no trace."""
    x, labels = Tensor(shape=(8, 4, 6, 6)), Tensor(shape=(8,), dtype="int64")
    weights = [Tensor(shape=shape).Normal(0, 0.1) for shape in ((8, 4, 3, 3), (128, 5))]
    hidden = ops.dropout(ops.tanh(ops.conv(x, weights[0])))
    loss = ops.softmax_cross_entropy(hidden.reshape((8, 128)) @ weights[1], labels)
    sgd = dg.updaters.SGD(0.1, momentum=0.9)
    for pair in zip(weights, dg.grad(loss, weights), strict=True):
        sgd.append(pair)
    step, rng, losses = dg.function([x, labels], loss, updater=sgd), np.random.default_rng(0), []
    for number in range(_STEPS):
        classes = rng.integers(5, size=8) + 5 * (number == _STEPS - 2)
        with suppress(BadIndexError):
            losses.append(step(rng.normal(size=(8, 4, 6, 6)), classes))
    return [np.array(losses), *(w.get_value() for w in weights)]


def _lstm(x: Tensor) -> Tensor:
    outputs: Tensor = dg.nn.LSTM(8, 8)(x)[0]
    return outputs


_KERNELS: dict[str, Case] = {
    "softmax": partial(_with_gradients, ops.softmax, (37, 101)),
    "long sums": partial(_with_gradients, lambda x: x.mean(0), (5000, 3)),
    "normalisation": partial(_with_gradients, lambda x: ops.mvn(x, 0) * x, (5000, 8)),
    "causal attention": partial(
        _with_gradients, partial(ops.attention, causal=True), *[(1, 2, 70, 8)] * 3
    ),
    "LSTM": partial(_with_gradients, _lstm, (5, 3, 8)),
    "training": _training,
}
_LIBRARIES: dict[str, Case] = {
    "matrix product": partial(_with_gradients, lambda a, b: a @ b, (33, 64), (64, 40)),
    "convolution": partial(
        _with_gradients, partial(ops.conv, stride=2, pad=1), (2, 8, 9, 9), (16, 8, 3, 3)
    ),
    "groups and dilation": partial(
        _with_gradients, partial(ops.conv, dilation=2, group=2), (2, 8, 9, 9), (8, 4, 3, 3)
    ),
    "3-d convolution": partial(_with_gradients, ops.conv, (2, 4, 4, 5, 6), (4, 4, 2, 3, 3)),
    "bias and ReLU": _bias_and_relu,
    "attention": partial(_with_gradients, ops.attention, *[(1, 2, 32, 16)] * 3),
}


def _problem(case: Case, index: int, precision: str) -> str | None:
    def run_on(kind: str, number: int) -> Sequence[Array]:
        dg.set_random_seed(0)
        with dg.Workspace().as_default(), dg.device_scope(kind, number):
            return case()

    with warnings.catch_warnings(), dg.precision_scope(precision):
        warnings.simplefilter("error", FallbackWarning)
        try:
            found = run_on("gpu", index)
        except (dg.Error, FallbackWarning) as error:
            return str(error)
    for a, b in zip(found, run_on("reference", 0), strict=True):
        gap = np.abs(a - b).max() / np.abs(b).max() if a.shape == b.shape else np.inf
        if not gap <= _TOLERANCES[precision]:
            return f"it differs from NumPy by {gap:.1e} of the largest value"
    return None


def check_gpu(index: int, show: Callable[[str, object], None]) -> None:
    """Shows a line for each case, and raises if any fails."""
    started, backend = time.perf_counter(), backend_for(Device("gpu", index))
    assert isinstance(backend, CudaBackend)
    cases = [(name, case, "float32") for name, case in _KERNELS.items()]
    precisions = ["float32", "tf32", *backend.gpu.halves]
    cases += [(f"{name}, {p}", case, p) for name, case in _LIBRARIES.items() for p in precisions]
    failures = 0
    for name, case, precision in cases:
        problem = _problem(case, index, precision)
        show(name, f"FAILED: {problem}" if problem else "ok")
        failures += problem is not None
    chosen = backend.libraries.chosen
    show("Plans", ", ".join(f"{count} {name}" for name, count in chosen.items()))
    show("Graph launches", backend.gpu.queue.graph_launches)
    if failures:
        raise DeviceError(
            f"GPU {index} fails {failures} of {len(cases)} checks",
            fix="to find the part at fault, set DRAGONLITE_GPU_CUDNN, DRAGONLITE_GPU_CUBLAS and "
            "DRAGONLITE_GPU_GRAPHS to 0 in turn",
        )
    show("Check", f"passed in {time.perf_counter() - started:.0f} s")
