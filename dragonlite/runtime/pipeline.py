"""A graph with host operators in it: compiled stretches, with Python in between."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from dragonlite.backends.base import Backend
from dragonlite.core.sizes import Size
from dragonlite.core.storage import Storage
from dragonlite.errors import blaming
from dragonlite.graph.host import HostOp
from dragonlite.graph.multiple import Bundle, Item
from dragonlite.graph.primitives.views import Arange, Full, ViewOp
from dragonlite.graph.requirements import Binder, Requirement
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.walk import Either, ancestors
from dragonlite.runtime.executable import Executable, Part, Shapes


@dataclass
class _Stretch:
    executable: Executable
    inputs: list[Tensor]
    outputs: list[Tensor]


class Pipeline:
    """Called like an `Executable`. Work waits for the last stretch that can do it in time."""

    def __init__(
        self,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        updates: Mapping[Tensor, Tensor],
    ):
        self._inputs, self._names = list(inputs), [x.label for x in inputs]
        given, results = set(inputs), [*outputs, *updates.values()]
        nodes = [node for node in ancestors(results, given) if node not in given]
        requirements = [r for node in nodes for r in node.requirements]
        self._binder = Binder([x.shape for x in inputs], requirements)
        requirements = self._binder.requirements  # with no repeats
        self._binder.forget_the_undetermined()
        self._hosts = [node for node in nodes if isinstance(node.op, HostOp)]
        self._items: dict[Tensor, list[Tensor]] = {}
        for node in nodes:
            if isinstance(node.op, Item):
                self._items.setdefault(node.inputs[0], []).append(node)

        demands = [*(host.inputs for host in self._hosts), results]
        reads, kept = self._share_out(demands, given)
        self._stretches = []
        # A stretch also gets the tensors that determine sizes, whether it reads them or not.
        sizing = {dim: x for x in reversed(inputs) for dim in x.shape if isinstance(dim, Size)}
        for number, demand in enumerate(demands):
            last = number == len(self._hosts)
            takes = [*sizing.values(), *reads[number], *(updates if last else ())]
            # Binding the last host operator's results checks their shapes.
            found = self._results_of(self._hosts[number - 1]) if number else []
            takes = list(dict.fromkeys([*takes, *found]))
            gives = outputs if last else [x for x in demand if x not in takes] + kept[number]
            gives = list(gives if last else dict.fromkeys(gives))
            known = _determined(takes, requirements)
            executable = Executable(Part(takes, gives, updates if last else {}), requirements=known)
            self._stretches.append(_Stretch(executable, takes, gives))
            for x in () if last else self._results_of(self._hosts[number]):
                sizing |= {dim: x for dim in x.shape if isinstance(dim, Size) and dim not in sizing}
        self._storages = {
            x: Storage((), x.dtype)
            for stretch, host in zip(self._stretches, self._hosts, strict=False)
            for x in (*stretch.outputs, *self._results_of(host))
        }

    def _results_of(self, node: Tensor) -> list[Tensor]:
        return self._items.get(node, []) if isinstance(node.spec, Bundle) else [node]

    def _share_out(
        self, demands: Sequence[Sequence[Tensor]], given: set[Tensor]
    ) -> tuple[list[list[Tensor]], list[list[Tensor]]]:
        """For each stretch, what it reads from before it, and what it leaves for later ones."""
        ready = given | {x for host in self._hosts for x in self._results_of(host)}
        maker: dict[Tensor, int] = {}
        reads: list[list[Tensor]] = []
        kept: list[list[Tensor]] = [[] for _ in demands]
        for number, demand in enumerate(demands):
            earlier = Either(ready, maker)
            nodes = ancestors(demand, earlier)
            reads.append([x for x in nodes if x in earlier])
            for x in reads[-1]:
                if x in maker:
                    kept[maker[x]].append(x)
            for x in nodes:
                if x not in earlier and not isinstance(x.op, ViewOp | Full | Arange):
                    maker.update(dict.fromkeys(self._results_of(x), number))
        return reads, kept

    def bind(self, shapes: Shapes) -> None:
        """Raises `ShapeError` if it is plain already that inputs of these shapes do not fit."""
        self._binder.bind(shapes, self._names)

    def __call__(
        self, backend: Backend, sources: Sequence[Storage], results: Sequence[Storage]
    ) -> None:
        held = self._storages | dict(zip(self._inputs, sources, strict=True))
        for stretch, host in zip(self._stretches, self._hosts, strict=False):
            taken, given = ([held[x] for x in xs] for xs in (stretch.inputs, stretch.outputs))
            if given:
                stretch.executable(backend, taken, given)
            else:
                stretch.executable.bind(tuple([source.shape for source in taken]))
            assert host.op is not None
            with blaming(host.origin):
                found = host.op.reference(*(held[x].read().copy() for x in host.inputs))
            for y in self._results_of(host):
                held[y].write(np.asarray(found[y.op.index] if isinstance(y.op, Item) else found))
        last = self._stretches[-1]
        last.executable(backend, [held[x] for x in last.inputs], results)


def _determined(inputs: Sequence[Tensor], requirements: Iterable[Requirement]) -> list[Requirement]:
    binder = Binder([x.shape for x in inputs], requirements)
    binder.forget_the_undetermined()
    return binder.requirements


def has_host_operators(inputs: Sequence[Tensor], results: Sequence[Tensor]) -> bool:
    given = set(inputs)
    return any(isinstance(x.op, HostOp) and x not in given for x in ancestors(results, given))
