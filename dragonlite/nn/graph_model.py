"""A graph that was scripted with no classes, as a `Model`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

from dragonlite.errors import DTypeError
from dragonlite.graph.deferred import call_for_several
from dragonlite.graph.scopes import current_mode
from dragonlite.graph.seeds import is_stream, new_stream
from dragonlite.graph.specialization import Resolution
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.workspace import is_state, plain_name
from dragonlite.nn.model import Entry, Model


class Graph(Model):
    """The graph from `inputs` to `outputs`. Its state is the variables that it reads."""

    def __init__(self, inputs: Tensor | Sequence[Tensor], outputs: Tensor | Sequence[Tensor]):
        self._single = isinstance(outputs, Tensor)
        self._inputs = [inputs] if isinstance(inputs, Tensor) else list(inputs)
        self._outputs = [outputs] if isinstance(outputs, Tensor) else list(outputs)

    def build(self, *inputs: Any, **options: Any) -> Any:
        if len(inputs) != len(self._inputs) or options:
            raise DTypeError(f"the graph takes {len(self._inputs)} tensors, in order")
        outputs = call_for_several(len(self._outputs), self._copied, list(inputs))
        return outputs[0] if self._single else outputs

    def _copied(self, inputs: list[Tensor]) -> list[Tensor]:
        givens = {x.resolved(): new for x, new in zip(self._inputs, inputs, strict=True)}
        resolution = Resolution(self._outputs, set(inputs), givens, current_mode(), True)
        done = {x: x for x in inputs}
        for x in resolution.nodes:
            if x.op is None and x.storage and is_stream(x.storage):  # each call draws afresh
                done[x] = Tensor.leaf(x.shape, x.dtype, new_stream())
        return resolution.specialize(self._outputs, done)

    def _own_state(self) -> dict[str, Tensor]:
        inputs = {x.resolved() for x in self._inputs}
        nodes = Resolution(self._outputs, inputs).nodes
        variables = [x for x in nodes if is_state(x) and x not in inputs]
        return {x.name or f"variable:{index}": x for index, x in enumerate(variables)}

    def _entries(self) -> dict[str, Entry]:
        """The keys of its `state_dict`: the variables' names, renumbered from the start.

        The workspace's own numbers depend on what else it has held, so they would not be stable.
        """
        entries, counts = {}, Counter[str]()
        for name, x in self._own_state().items():
            key = plain_name(name).replace("/", ".")
            entries[f"{key}_{counts[key]}" if counts[key] else key] = Entry(x)
            counts[key] += 1
        return entries
