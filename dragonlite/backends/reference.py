"""Runs each operator's NumPy reference on the graph as it was built, with no compiler.

A quantised graph is simplified first, so that its levels are exactly those of the kernels.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dragonlite.backends.base import Backend, Run
from dragonlite.base.interrupts import to_the_end
from dragonlite.compiler.constants import own_leaves
from dragonlite.compiler.rewrite import rewrite
from dragonlite.compiler.simplify import EXPANSIONS, SIMPLIFICATIONS
from dragonlite.compiler.task import Task
from dragonlite.core.memory import Array, Memory, Unchanging
from dragonlite.core.ports import Ports
from dragonlite.core.sizes import Sizes
from dragonlite.graph.multiple import MultipleResults
from dragonlite.graph.op import INTEGER_PRECISION
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.walk import ancestors

# NumPy's ValueErrors for an array whose size does not even fit an address.
_BEYOND_ADDRESSES = ("array is too big", "Maximum allowed", "iterator is too large")


class ReferenceBackend(Backend):
    name = "reference"

    def honours(self, precision: str) -> bool:
        return True

    def compile(self, task: Task) -> list[ReferenceProgram]:
        """It prepares and saves nothing: a second part computes again from the first's inputs."""
        first = ReferenceProgram(task, task.constants)
        return [first, ReferenceProgram(task.then, task.inputs)] if task.then else [first]


class ReferenceProgram:
    plan = None

    def __init__(self, task: Task, taken: Sequence[Tensor]):
        self.ports = Ports(takes=range(len(taken)))
        self._inputs, self._outputs = [*task.inputs, *taken], task.outputs
        if INTEGER_PRECISION in task.precisions():
            # Folding the scales rounds otherwise, which moves values to the next level.
            leaves = {x: Tensor.leaf(x.shape, x.dtype) for x in taken} | own_leaves(task)
            self._outputs = rewrite(task.outputs, [*EXPANSIONS, *SIMPLIFICATIONS], leaves)
            self._inputs = [leaves[x] for x in self._inputs]
        given = set(self._inputs)
        self._nodes = [node for node in ancestors(self._outputs, given) if node not in given]
        self._last_user = {x: node for node in self._nodes for x in node.inputs}
        for output in self._outputs:
            self._last_user.pop(output, None)

    def bind(self, sizes: Sizes) -> Run:
        ops = [node.op.with_sizes(sizes) for node in self._nodes if node.op]

        def array(memory: Memory, x: Tensor, write: bool) -> Array:
            return np.ndarray(sizes.shape(x.shape), x.dtype, memory.host(write))

        def run(inputs: Sequence[Memory], outputs: Sequence[Memory], taken: Unchanging) -> None:
            given = zip(self._inputs, [*inputs, *taken.memories], strict=True)
            values = {x: array(memory, x, write=False) for x, memory in given}
            for node, op in zip(self._nodes, ops, strict=True):
                try:
                    with np.errstate(all="ignore"):
                        result = op.reference(*(values[x] for x in node.inputs))
                except ValueError as error:
                    if str(error).startswith(_BEYOND_ADDRESSES):
                        raise MemoryError(str(error)) from None
                    raise
                if not isinstance(op, MultipleResults):
                    result = np.asarray(result, node.dtype)
                    assert result.shape == sizes.shape(node.shape), op
                values[node] = result
                for x in node.inputs:
                    if self._last_user.get(x) is node:
                        values.pop(x, None)
            # A result may be a view of an input that another result overwrites.
            results = [values[y].copy() for y in self._outputs]

            def store() -> None:
                for y, memory, result in zip(self._outputs, outputs, results, strict=True):
                    array(memory, y, write=True)[...] = result

            to_the_end(store)  # as a native call would

        return run
