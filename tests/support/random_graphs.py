"""Random graphs of maps, views, reductions, joins and products, over two symbolic sizes."""

import random

import numpy as np

from dragonlite import ops
from dragonlite.core.sizes import example, product, replaced, symbol
from dragonlite.core.storage import Storage
from dragonlite.graph.primitives.views import Pad, narrow
from dragonlite.ops.array import arange, full
from dragonlite.runtime.job import Job, Part
from tests.support.graphs import REFERENCE, Graph, assert_close, leaf, normal

_MAX_ELEMENTS = 20_000


class RandomGraph:
    """`sizes` fixes the two sizes as constants. Every operation is continuous, so none flips."""

    def __init__(self, seed, steps, sizes=None):
        self._random = choose = random.Random(seed)
        self.symbols = sizes or (symbol("m", 5), symbol("n", 9))
        self._dims = [*self.symbols, *self.symbols, 1, 2, 3, 17]
        self.inputs, self._pool = [], []
        self._new_input(self.symbols)
        self._new_input([choose.choice(self._dims) for _ in range(choose.randint(1, 4))])
        moves = [getattr(self, name) for name in dir(self) if name.startswith("_try_")]
        while len(self._pool) < steps:
            y = choose.choice(moves)(choose.choice(self._pool[-4:]))
            if y is not None and y.ndim <= 5 and example(y.size) <= _MAX_ELEMENTS:
                self._pool.append(y)
        self.outputs = [self._pool[-1], *choose.choices(self._pool, k=2)]
        self.updates = {
            x: choose.choice([y for y in self._pool if y.shape == x.shape])
            for x in self.inputs
            if choose.random() < 0.6
        }

    def check(self, backend, rng, sizes):
        graph = Graph(self.inputs, self.outputs, self.updates)
        for values in sizes:
            known = dict(zip(self.symbols, values, strict=True))
            arrays = [normal(rng, *(known.get(d, d) for d in x.shape)) for x in self.inputs]
            graph.check(backend, *arrays, tolerance=3e-4)

    def check_in_two_parts(self, backend, rng, sizes):
        """An earlier value is computed by one program, and the outputs by a later one."""
        early = self._random.choice(self._pool)
        late = leaf(*self.outputs[0].shape)
        outputs = [self.outputs[0] * late, *self.outputs[1:]]
        split = Job(Part(self.inputs, [early]), Part([late], outputs)).executable()
        whole = Graph([*self.inputs, late], [early, *outputs])
        for values in sizes:
            known = dict(zip(self.symbols, values, strict=True))
            arrays = [normal(rng, *(known.get(d, d) for d in x.shape)) for x in self.inputs]
            sources, results = list(map(Storage.of, arrays)), [Storage() for _ in range(4)]
            saved = split(backend, sources, results[:1])
            found = [results[0].read().copy()]
            for storage in (*sources, results[0]):  # the second part must not see this
                storage.write(np.full(storage.shape, np.nan))
            arrays.append(normal(rng, *split.last_sizes.shape(late.shape)))
            split.resume(saved, [Storage.of(arrays[-1])], results[1:])
            found += [storage.read() for storage in results[1:]]
            for actual, expected in zip(found, whole(REFERENCE, *arrays), strict=True):
                assert_close(actual, expected, 3e-4)

    def _new_input(self, shape):
        self.inputs.append(leaf(*shape))
        self._pool.append(self.inputs[-1])
        return self.inputs[-1]

    def _like(self, shape):
        """A tensor of this shape: an old one if there is one, or else a new input."""
        known = [x for x in self._pool if x.shape == tuple(shape)]
        if known and self._random.random() < 0.8:
            return self._random.choice(known)
        if all(isinstance(dim, int) or dim in self.symbols for dim in shape):
            return self._new_input(shape)
        return ops.tanh(arange(product(shape)).reshape(shape) * 0.1)

    def _axis(self, x):
        return self._random.randrange(x.ndim)

    def _try_map(self, x):
        maps = [ops.tanh, ops.relu, lambda x: 1 - x, lambda x: x * 1, lambda x: x * 0.5]
        return self._random.choice(maps)(x)

    def _try_combine(self, x):
        other = self._like(x.shape)
        return self._random.choice([x + other, ops.tanh(x) * other, ops.maximum(x, other)])

    def _try_broadcast(self, x):
        shape = [self._random.choice([dim, 1]) for dim in x.shape]
        return x - self._random.choice([self._like(shape), full(1, tuple(shape), x.dtype)])

    def _try_repeat(self, x):
        return x.broadcast_to([self._random.choice(self._dims) if d == 1 else d for d in x.shape])

    def _try_transpose(self, x):
        return x.transpose(self._random.sample(range(x.ndim), x.ndim))

    def _try_reshape(self, x):
        dims = self._random.sample([*x.shape, 1], x.ndim + 1)
        cut = self._random.randint(1, len(dims))
        return x.reshape((product(dims[:cut]), *dims[cut:]))

    def _try_reduce(self, x):
        axes = [axis for axis in range(x.ndim) if self._random.random() < 0.5]
        keep = self._random.random() < 0.6 or len(axes) == x.ndim
        if self._random.random() < 0.3:
            return ops.maximum(x.max(axes, keep), -9)
        return x.sum(axes, keep) * 0.125

    def _try_concat(self, x):
        axis = self._axis(x)
        other = self._like(replaced(x.shape, axis, self._random.choice(self._dims)))
        return ops.concat(self._random.choice([[x, other], [other, x, x]]), axis)

    def _try_slice(self, x):
        axis = self._axis(x)
        return narrow(x, axis, x.shape[axis] // 3, x.shape[axis] // 2)

    def _try_pad(self, x):
        axis = self._axis(x)
        starts = replaced((0,) * x.ndim, axis, 1)
        return Pad(starts, replaced(x.shape, axis, x.shape[axis] + 3))(x)

    def _try_matmul(self, x):
        if x.ndim < 2:
            return None
        shape = x.shape[-1], self._random.choice(self._dims)
        other = self._like(shape) if self._random.random() < 0.5 else self._like(shape[::-1]).T
        return x @ other * 0.25
