"""What a back end is asked to compile."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from dragonlite.graph.tensor import Tensor
from dragonlite.graph.walk import ancestors


@dataclass(frozen=True)
class Task:
    """A graph from `inputs` to `outputs`. The inputs may be any tensors: the graph is cut there."""

    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    #: For each output that is given the same memory as an input, that input's position.
    overwrites: Mapping[int, int] = field(default_factory=dict)
    #: Further inputs, which seldom change. A task that has a second part has none.
    constants: Sequence[Tensor] = ()
    #: A second part, such as a backward pass, to be run later on inputs of its own. It may use any
    #: value of this one. The two are compiled together, so those values keep the kernels' layout.
    then: Task | None = None
    #: Whether to compute values again where holding them would take much memory.
    recomputes: bool = False

    @property
    def parts(self) -> list[Task]:
        return [self, self.then] if self.then else [self]

    def precisions(self) -> set[str]:
        """The precisions that its operators were built for."""
        return {name for some in self.nodes() for x in some if x.op for name in x.op.precisions}

    def nodes(self) -> list[list[Tensor]]:
        """For each part, the nodes that it is the first to need."""
        known, found = set(self.constants), []
        for part in self.parts:
            known.update(part.inputs)
            found.append([node for node in ancestors(part.outputs, known) if node not in known])
            known.update(found[-1])
        return found
