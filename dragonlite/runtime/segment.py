"""`Segment`, a stretch of operations that are compiled together, and `Pass`, one run of it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Container, Iterable, Sequence, Set
from typing import Any, NamedTuple

from dragonlite.backends.base import Backend
from dragonlite.core.storage import Checkpoint, Storage
from dragonlite.runtime.executable import Alarm, Saved, Shapes
from dragonlite.runtime.operations import GraphOperation, Holder, inputs_of
from dragonlite.runtime.replay import Promise
from dragonlite.runtime.segment_metadata import Effects, SegmentMetadata, SegmentSpec, Variant, Way
from dragonlite.runtime.signature import Pattern, Signatures, typical_shape

NOTHING: frozenset[Storage] = frozenset()

_SHAPE, _SNAPSHOT = operator.attrgetter("shape"), Storage.snapshot


class _Choice(NamedTuple):
    metadata: SegmentMetadata
    variant: Variant
    #: The storages that must have these shapes before the run, though it may not write them.
    sized: list[Storage]
    shapes: list[tuple[int, ...]]


class Segment:
    """Runs `operations` as one program, which fills only the `needed` outputs; None means all.

    If it `replays`, each output that it drops is left with a promise to compute it on demand, and
    a backward pass may follow. A run that raises leaves the variables as they were.
    """

    def __init__(
        self,
        operations: Sequence[GraphOperation],
        needed: Container[Storage] | None,
        replays: bool,
        recomputes: bool,
    ):
        self._recomputes = recomputes
        self.operations, self._needed, self._replays = operations, needed, replays
        self.needs_backward = replays and any(x.needs_backward for x in operations)
        self.parameter_gradients = [x for each in operations for x in each.parameter_gradients]
        #: What it reads before it has written it, with their names.
        self.inputs = inputs_of(operations)
        self._signatures = Signatures()
        self._by_patterns: dict[tuple[Pattern, ...], SegmentMetadata] = {}
        self._last: tuple[Shapes, SegmentMetadata] | None = None
        #: The last run's shapes and options, and the `_Choice` that served them.
        self._choice: tuple[object, Any] = None, None

    def metadata(self, shapes: Shapes) -> SegmentMetadata:
        """The metadata of the graph for inputs of these shapes. One serves all batch sizes."""
        if self._last is None or self._last[0] != shapes:
            operations = self.operations
            declared = {storage for operation in operations for storage in operation.declared}
            free = {x: s for x, s in zip(self.inputs, shapes, strict=True) if x not in declared}
            patterns = self._signatures.patterns(list(free.values()))
            if patterns not in self._by_patterns:
                usual = {x: s for each in operations[::-1] for x, s in each.usual_shapes.items()}
                examples = [typical_shape(shape, usual.get(x)) for x, shape in free.items()]
                settings = [operation.settings for operation in operations]
                spec = SegmentSpec(
                    operations, settings, patterns, examples, self._needed, self._recomputes
                )
                self._by_patterns[patterns] = SegmentMetadata(spec, self.inputs)
            self._last = shapes, self._by_patterns[patterns]
        return self._last[1]

    def reshape(self) -> None:
        """Shape the outputs for the inputs as they are now."""
        shapes = _shapes_of(self.inputs)
        metadata = self.metadata(shapes)
        _resize(
            pair for pair in metadata.shapes(shapes, False) if pair[0] in metadata.forward.outputs
        )

    def _choose(self, shapes: Shapes, way: Way, keep: Set[Storage], accumulate: bool) -> _Choice:
        metadata = self.metadata(shapes)
        variant = metadata.variant(way, keep, accumulate or way is Way.FORWARD)
        sized = []
        if (variant.first.dropped and self._replays) or metadata.forward.carried:
            sized += metadata.shapes(shapes, False)
        if way is Way.FUSED:
            sized += metadata.shapes(shapes, True)
        return _Choice(metadata, variant, [x for x, _ in sized], [shape for _, shape in sized])

    def run(
        self,
        backend: Backend,
        way: Way = Way.FORWARD,
        keep: Set[Storage] = NOTHING,
        accumulate: bool = True,
        alarms: list[Alarm] | None = None,
        recycled: Sequence[Storage] = (),
    ) -> Pass | None:
        """Run forward, and backward too if the `way` is fused. Gives a pass to go back from.

        It also fills the outputs and gradients in `keep`. Without `accumulate`, the backward pass
        replaces the parameters' gradients. `alarms` and `recycled` are as for an `Executable`.
        """
        if not self.needs_backward:
            way = Way.FORWARD
        shapes = tuple(map(_SHAPE, self.inputs))
        if (asked := (shapes, way, keep, accumulate)) != self._choice[0]:
            self._choice = asked, self._choose(*asked)
        metadata, variant, sized, sizes = self._choice[1]
        if list(map(_SHAPE, sized)) != sizes:
            _resize(zip(sized, sizes, strict=True))
        reads, results, dropped = variant.first
        promises = bool(dropped) and self._replays
        sources = metadata.sources()
        constants = metadata.constants(way)
        varying = sources[: metadata.forward.first_constant] if way is Way.FORWARD else sources

        # What a lone operation saves is all that it can need, so its inputs may be overwritten.
        goes_back = self.needs_backward and not (self._needed is None and way is Way.SPLIT)
        snapshots: list[Sequence[Storage]] = []
        promise = None
        if promises or goes_back:
            unchanged = constants.snapshots()
            _withdraw_promises(variant.first)
            snapshots = [list(map(_SNAPSHOT, varying)), unchanged]
        if promises and way is Way.FUSED:
            seeds = [storage.snapshot() for storage in metadata.backward.seeds]
            promise = Promise(metadata.fused_replay, backend, [*snapshots, seeds])
        elif promises:
            promise = Promise(metadata.replay, backend, snapshots)
        for storage in dropped if promise else ():
            storage.pending = promise

        updated = metadata.forward.updated
        before = Checkpoint([x.storage for x in updated if x.storage]) if updated else None
        try:
            given = varying + _storages(reads) if reads else varying
            saved = variant.executable(backend, given, results, constants, alarms, recycled)
        except BaseException:
            if before:
                before.restore()
            raise
        if not self.needs_backward:
            return None
        written = None
        if goes_back and way is not Way.FUSED:
            written = {x: x.snapshot() for x in metadata.forward.visible if not x.pending}
        return Pass(
            self, metadata, backend, shapes, variant, saved, sources, snapshots, written, promise
        )

    def rerun(
        self,
        backend: Backend,
        values: dict[Storage, Storage],
        keep: Set[Storage] = NOTHING,
        accumulate: bool = True,
    ) -> Pass:
        """A forward pass that only saves for a backward one, and changes no storage.

        It reads `values` in place of their keys where it has them, and adds its outputs to them.
        """
        shapes = _shapes_of(values.get(storage, storage) for storage in self.inputs)
        metadata = self.metadata(shapes)
        variant, sources = metadata.variant(Way.SPLIT, keep, accumulate), metadata.sources()
        metadata.release_prepared_weights()
        changed = {*metadata.forward.outputs, *(x.storage for x in metadata.forward.updated)}
        values |= {x: Storage.of(values.get(x, x).read()) for x in sources if x in changed}
        values |= {x: Storage((), x.dtype) for x in variant.first.results}
        _resize(
            (values[x], shape)
            for x, shape in metadata.shapes(shapes, False)
            if x in metadata.forward.carried
        )
        given, results = ([values.get(x, x) for x in xs] for xs in (sources, variant.first.results))
        saved = variant.executable(backend, given, results, alarms=[])
        return Pass(self, metadata, backend, shapes, variant, saved, sources, [], None, None)


class Pass:
    """One forward run of a segment, and all that a backward pass needs of it."""

    def __init__(
        self,
        segment: Segment,
        metadata: SegmentMetadata,
        backend: Backend,
        shapes: Shapes,
        variant: Variant,
        saved: Saved | None,
        sources: list[Storage],
        snapshots: list[Sequence[Storage]],
        written: dict[Storage, Storage] | None,
        promise: Promise | None,
    ):
        self.segment, self.metadata, self.backend, self.shapes = segment, metadata, backend, shapes
        self.variant, self.saved, self.sources, self.promise = variant, saved, sources, promise
        #: Snapshots of the sources as they were read, in lists that follow each other.
        self.snapshots = snapshots
        #: Snapshots of the outputs that a backward pass would read; None if none were taken.
        self.written = written

    def _as_read(self) -> dict[Storage, Storage]:
        return dict(zip(self.sources, (x for some in self.snapshots for x in some), strict=True))

    @property
    def fits(self) -> bool:
        """Whether the inputs still have the shapes that they had."""
        return self.shapes == _shapes_of(self.segment.inputs)

    def disturbed(self) -> set[GraphOperation] | None:
        """The operations whose backward pass must see an edit; None if that cannot be told.

        The fused backward pass sees no edits, so it is right only if the set is empty. Once a
        dropped output has been handed out, nobody knows what became of it.
        """
        if self.written is None or not self.fits:
            return None
        known, rereads = self._as_read() | self.written, self.metadata.rereads
        read = {storage for storages in rereads.values() for storage in storages}
        if any(x not in known and x.pending is not self.promise for x in read):
            return None
        weights = (x.storage for x in self.metadata.forward.weights)
        if not all(x in known and x.holds(known[x]) for x in weights if x):
            return set(rereads)
        edited = {x for x in read if x in known and not x.holds(known[x])}
        return {operation for operation, read in rereads.items() if not edited.isdisjoint(read)}

    def apart(self, alone: Callable[[GraphOperation], Segment]) -> dict[GraphOperation, Pass]:
        """The same pass run again, with each operation alone, for going back one at a time."""
        values = self._as_read()
        return {x: alone(x).rerun(self.backend, values) for x in self.segment.operations}

    def backward(self, keep: Set[Storage] = NOTHING, accumulate: bool = True) -> None:
        """Go back from the seeds. If the forward pass saved too little, it runs again first."""
        metadata = self.metadata
        if self.saved is None or self.variant.accumulates != accumulate:
            again = self.segment.rerun(self.backend, self._as_read(), keep, accumulate)
            self.variant, self.saved = again.variant, again.saved
        effects = self.variant.second
        assert self.saved and effects
        _resize(metadata.shapes(self.shapes, True))
        if effects.dropped:
            seeds = [storage.snapshot() for storage in metadata.backward.seeds]
            promise = Promise(metadata.gradient_replay, self.backend, [*self.snapshots, seeds])
            for storage in effects.dropped:
                storage.pending = promise
        self.variant.executable.resume(self.saved, _storages(effects.reads), effects.results)


def _shapes_of(storages: Iterable[Storage]) -> Shapes:
    return tuple(map(_SHAPE, storages))


def _resize(shapes: Iterable[tuple[Storage, tuple[int, ...]]]) -> None:
    for storage, shape in shapes:
        if storage.shape != shape:
            storage.resize(shape)


def _storages(places: Iterable[Storage | Holder]) -> list[Storage]:
    return [storage for x in places if (storage := x if isinstance(x, Storage) else x.storage)]


def _withdraw_promises(effects: Effects) -> None:
    """End the last pass's promises, which frees the memory of their snapshots for this one's."""
    for storage in effects.dropped:
        storage.pending = None
    for storage in effects.results:
        storage.pending = None
