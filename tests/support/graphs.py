"""Running a graph on a chosen back end, and comparing results."""

import functools

import numpy as np

from dragonlite.backends.cpu.machine import Machine
from dragonlite.backends.reference import ReferenceBackend
from dragonlite.compiler.plan import make_plans
from dragonlite.compiler.task import Task
from dragonlite.core.constants import Constants
from dragonlite.core.sizes import symbol
from dragonlite.core.storage import Storage
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.walk import leaves
from dragonlite.runtime.job import Job, Part
from tests.support.guards import GuardedBackend

REFERENCE = ReferenceBackend()

#: Every vector width, with thread counts that do and do not divide the work.
MACHINES = [
    Machine(lanes=4, registers=16, threads=1),
    Machine(lanes=4, registers=32, threads=4),
    Machine(lanes=8, registers=16, threads=3),
    Machine(lanes=16, registers=32, threads=2),
    Machine(lanes=16, registers=32, threads=5),
]

cpu_backend = functools.cache(GuardedBackend)


def machine_id(machine):
    return f"{machine.lanes}lanes-{machine.threads}threads"


def leaf(*shape, dtype="float32"):
    """An input. None is a size that varies."""
    dims = tuple(symbol("n", 8) if dim is None else dim for dim in shape)
    return Tensor.leaf(dims, np.dtype(dtype))


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


class Graph:
    """Calling it gives the outputs, and then the new value of each input in `updates`.

    The values that the graph holds are its constants.
    """

    def __init__(self, inputs, outputs, updates=None, in_place=True):
        updates = updates or {}
        self._held = leaves([*outputs, *updates.values()], set(inputs))
        self._updated = [list(inputs).index(x) for x in updates]
        self._outputs = list(outputs)
        part = Part(list(inputs), outputs, updates, updates if in_place else ())
        self.executable = Job(part, constants=self._held).executable()

    def __call__(self, backend, *arrays):
        sources = [Storage.of(np.asarray(a)) for a in arrays]
        constants = Constants().current([x.storage for x in self._held])
        sizes = self.executable.sizes_for(tuple(s.shape for s in sources) + constants.shapes)
        # Fresh memory is zero, which would hide an element that no kernel writes.
        results = [
            Storage.of(np.full(sizes.shape(y.shape), 77).astype(y.dtype)) for y in self._outputs
        ]
        self.executable(backend, sources, results, constants)
        return [s.read().copy() for s in results + [sources[i] for i in self._updated]]

    def check(self, backend, *arrays, tolerance=1e-5):
        """Assert that `backend` agrees with the reference."""
        pairs = zip(self(backend, *arrays), self(REFERENCE, *arrays), strict=True)
        for actual, expected in pairs:
            assert actual.dtype == expected.dtype
            assert_close(actual, expected, tolerance)


def plan_of(inputs, outputs, backend=None):
    task = Task([*inputs, *leaves(outputs, set(inputs))], outputs)
    (plan,) = make_plans(task, backend or cpu_backend(MACHINES[3]))
    return plan


def assert_close(actual, expected, tolerance=1e-5, label=""):
    """`tolerance` is relative to the largest finite element, since sums cancel."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape, label
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected, label)
        return
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0.1)
    np.testing.assert_allclose(actual, expected, 0, tolerance * scale, err_msg=label)


def finite_differences(cost, array, step):
    """The slope of `cost()` for each element of `array`, which it must read afresh."""
    slopes = np.zeros(array.shape)
    for index in np.ndindex(array.shape):
        centre = array[index]
        array[index] = centre + step
        above = cost()
        array[index] = centre - step
        slopes[index] = (above - cost()) / (2 * step)
        array[index] = centre
    return slopes
