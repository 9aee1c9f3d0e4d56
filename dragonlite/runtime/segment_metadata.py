"""What running a segment must know about its graph. On a cache hit, the graph is never built."""

from __future__ import annotations

import enum
import functools
import operator
import weakref
from collections.abc import Callable, Container, Iterable, Mapping, Sequence, Set
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from dragonlite.base import cache
from dragonlite.base.collector import collector_paused
from dragonlite.base.lazy import cached_property
from dragonlite.base.recent import Recent
from dragonlite.core.constants import Constants
from dragonlite.core.revisions import revisions
from dragonlite.core.sizes import Shape
from dragonlite.core.storage import Storage
from dragonlite.graph.requirements import Binder
from dragonlite.runtime import pickling
from dragonlite.runtime.executable import NO_CONSTANTS, Executable, Shapes
from dragonlite.runtime.operations import GraphOperation, Holder
from dragonlite.runtime.replay import Replay
from dragonlite.runtime.signature import Pattern

if TYPE_CHECKING:
    from dragonlite.runtime.job import Job
    from dragonlite.runtime.segment_graph import SegmentGraph

_T = TypeVar("_T")
_STORAGE = operator.attrgetter("storage")

# Variants kept for different sets of watched blobs, and tables of shapes for different inputs.
_KEPT_VARIANTS, _KEPT_SHAPES = 12, 128


class Way(enum.Enum):
    """Which passes a variant runs."""

    FORWARD = "forward alone, on prepared weights"
    SPLIT = "forward, and backward later from what that saved"
    FUSED = "forward and backward in one program"

    __hash__ = object.__hash__  # an enum's own runs Python code, in every pass


class SegmentSpec(NamedTuple):
    """All that a segment's graph is built from."""

    operations: Sequence[GraphOperation]
    #: Each operation's settings, as they were when the spec was made.
    settings: Sequence[Any]
    #: For each input that no operation declares, the sizes that are fixed, and likely ones.
    patterns: Sequence[Pattern]
    examples: Sequence[tuple[int, ...]]
    #: The outputs that every variant fills; None stands for all of them.
    needed: Container[Storage] | None
    recomputes: bool


class ShapeTable(NamedTuple):
    """The shapes of some storages, as formulas of the shapes of the inputs."""

    binder: Binder
    input_names: list[str]
    shapes: dict[Storage, Shape]

    def evaluate(self, inputs: Shapes) -> list[tuple[Storage, tuple[int, ...]]]:
        sizes = self.binder.bind(inputs, self.input_names)
        return [(storage, sizes.shape(shape)) for storage, shape in self.shapes.items()]


class ForwardFacts(NamedTuple):
    """What a segment's forward pass reads and writes."""

    outputs: dict[Storage, None]
    #: What it reads besides the inputs. Those from `first_constant` on seldom change.
    variables: list[Holder]
    first_constant: int
    #: The variables that a pass changes, and the others.
    updated: list[Holder]
    weights: list[Holder]
    #: The storages of the variables whose shapes follow the inputs'.
    carried: list[Storage]
    #: The outputs that a backward pass would read from their storages.
    visible: list[Storage]
    #: The shapes of the outputs and of the carried variables.
    shapes: ShapeTable


class BackwardFacts(NamedTuple):
    """What a segment's backward pass reads and writes."""

    #: The inputs' gradients that it gives, and the gradients that it starts from.
    outputs: list[Storage]
    seeds: list[Storage]
    shapes: ShapeTable


class Effects(NamedTuple):
    """What one run of a variant does to storages."""

    #: Further inputs: seeds, gradients to add to, and what a lone operation reads again.
    reads: Sequence[Storage | Holder]
    results: list[Storage]
    dropped: list[Storage]


class Variant(NamedTuple):
    """A segment's executable for one `Way` and one set of outputs to fill, with its effects."""

    executable: Executable
    accumulates: bool
    first: Effects
    #: The effects of the backward pass, where that is a program of its own.
    second: Effects | None


def _graph_of(spec: SegmentSpec) -> SegmentGraph:
    from dragonlite.runtime.segment_graph import SegmentGraph

    with collector_paused():
        return SegmentGraph(spec)


class SegmentMetadata:
    """The storages, shapes, variants and replays of one segment's graph.

    If every operation has a `key`, they are kept in the cache. There, each storage, variable and
    operation goes by its place in the list of the operations' `members`, so they serve any net.
    """

    def __init__(self, spec: SegmentSpec, inputs: Iterable[Storage]):
        self._spec, self._inputs = spec, list(inputs)
        self._graph = functools.cache(functools.partial(_graph_of, spec))
        self._key, self._members, self._examples = None, [], tuple(spec.examples)
        if all(x.key for x in spec.operations):
            self._members = list(dict.fromkeys(x for y in spec.operations for x in y.members))
            needed = spec.needed is None or [x in spec.needed for x in self._members]
            keys = [operation.key for operation in spec.operations]
            self._key = cache.key_of(
                keys, spec.settings, spec.patterns, spec.examples, needed, spec.recomputes
            )
        self.forward = self._recall("forward", lambda graph: graph.forward_facts())
        self._optional = self._droppable(self.forward.outputs, set(self._inputs))
        self._constants, self._revision = NO_CONSTANTS, -1
        self._sources: list[Storage] = []
        self._constant_sources: list[Storage] = []
        self._variants: Recent[tuple[object, ...], Variant] = Recent(_KEPT_VARIANTS)
        self._shapes: Recent[tuple[Shapes, bool], list[tuple[Storage, tuple[int, ...]]]]
        self._shapes = Recent(_KEPT_SHAPES)

    def _named(self, *name: object) -> str | None:
        return self._key and cache.key_of(self._key, *name)

    def _recall(self, name: object, ask: Callable[[SegmentGraph], _T]) -> _T:
        """The answer to `ask` from the cache, or else from the graph, which is built for that."""
        if self._key is None:
            return ask(self._graph())
        members = [*self._members, *self._spec.operations]
        content = cache.recalled(
            self._named(name), lambda: pickling.dumps(ask(self._graph()), members)
        )
        found: _T = pickling.loads(content, members)
        return found

    @cached_property
    def backward(self) -> BackwardFacts:
        return self._recall("backward", lambda graph: graph.backward_facts())

    @cached_property
    def rereads(self) -> Mapping[GraphOperation, list[Storage]]:
        """For each operation, the storages whose edits its backward pass would see."""
        return self._recall("rereads", lambda graph: graph.rereads())

    def sources(self) -> list[Storage]:
        """The storages that a pass reads: the inputs, and then the variables.

        They are looked up again after each revision, since nets can swap their weights' storages.
        """
        if self._revision != (revision := revisions.latest):
            self._sources = [*self._inputs, *map(_STORAGE, self.forward.variables)]
            self._constant_sources = self._sources[self.forward.first_constant :]
            self._revision = revision
        return self._sources

    def constants(self, way: Way) -> Constants:
        """The constants among the `sources`. Only a pass that goes forward alone has any."""
        if way is Way.FORWARD:
            self._constants = self._constants.current(self._constant_sources)
        else:
            self.release_prepared_weights()
        return self._constants

    def release_prepared_weights(self) -> None:
        """Free the prepared weights when training begins, since its updates would outdate them."""
        if self._constants is not NO_CONSTANTS:
            self._constants = NO_CONSTANTS
            for variant in self._variants.values():
                variant.executable.release_prepared_weights()

    def shapes(self, inputs: Shapes, gradients: bool) -> list[tuple[Storage, tuple[int, ...]]]:
        """The shape of each output and carried variable, or else of each gradient."""
        table = self.backward.shapes if gradients else self.forward.shapes
        return self._shapes.find((inputs, gradients), table.evaluate, inputs)

    def _droppable(self, values: Iterable[Storage], read: Container[Storage]) -> frozenset[Storage]:
        if (needed := self._spec.needed) is None:
            return frozenset()
        return frozenset(x for x in values if x not in read and x not in needed)

    @cached_property
    def _optional_with_gradients(self) -> frozenset[Storage]:
        return self._optional | self._droppable(self.backward.outputs, set(self.backward.seeds))

    def variant(self, way: Way, keep: Set[Storage], accumulates: bool) -> Variant:
        """The variant for `way` that also fills `keep`.

        If it `accumulates`, it adds to the parameters' gradients; otherwise it replaces them.
        """
        optional = self._optional if way is Way.FORWARD else self._optional_with_gradients
        key = way, optional.intersection(keep), accumulates
        return self._variants.find(key, self._new_variant, way, optional, keep, accumulates)

    def _new_variant(
        self, way: Way, optional: Set[Storage], keep: Set[Storage], accumulates: bool
    ) -> Variant:
        dropped, graph = optional - keep, self._graph
        name = way.name, [x in dropped for x in self._members], accumulates
        effects = self._recall(name, lambda graph: graph.variant(way, dropped, accumulates)[1:])
        executable = Executable(
            lambda: graph().variant(way, dropped, accumulates)[0],
            self._named("job", name),
            self._examples,
        )
        return Variant(executable, accumulates, *effects)

    @cached_property
    def replay(self) -> Replay:
        """The replay that computes the outputs which a forward pass drops."""
        return self._replay(self.forward.outputs, gradients=False)

    @cached_property
    def gradient_replay(self) -> Replay:
        return self._replay(self.backward.outputs, gradients=True)

    @cached_property
    def fused_replay(self) -> Replay:
        return self._replay([*self.forward.outputs, *self.backward.outputs], gradients=True)

    def _replay(self, outputs: Iterable[Storage], gradients: bool) -> Replay:
        optional = self._optional_with_gradients if gradients else self._optional
        dropped = [storage for storage in outputs if storage in optional]
        if self._key is None:
            return Replay(self._graph().replay(dropped, gradients).executable(), dropped)

        # Storages hold the replay, so strong references back would make a cycle.
        operations, storages = (list(map(weakref.ref, x)) for x in (self._spec.operations, dropped))
        spec = self._spec._replace(operations=(), needed=None)

        def job() -> Job:
            graph = _graph_of(spec._replace(operations=_alive(operations)))
            return graph.replay(_alive(storages), gradients)

        return Replay(
            Executable(job, self._named("replay", len(dropped), gradients), self._examples), dropped
        )


def _alive(references: Iterable[weakref.ref[Any]]) -> list[Any]:
    return [reference() for reference in references]
