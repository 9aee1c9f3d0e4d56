"""A graph compiled once for each back end, bound for each size, and run on storages."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from dragonlite.backends.base import Backend, Call, Run, Transfer
from dragonlite.base import cache
from dragonlite.base.collector import collector_paused
from dragonlite.base.lazy import cached_property
from dragonlite.base.recent import Recent
from dragonlite.core.constants import Constants
from dragonlite.core.dtypes import NO_FAULT, DType
from dragonlite.core.memory import Unchanging
from dragonlite.core.sizes import Sizes
from dragonlite.core.storage import Storage
from dragonlite.errors import BadIndexError, LimitError
from dragonlite.runtime.image import Image, warn_of_float32
from dragonlite.runtime.prepared import PreparedWeights
from dragonlite.runtime.size_classes import Shapes as Shapes
from dragonlite.runtime.size_classes import SizeClasses, is_far
from dragonlite.runtime.sparse import Scatter, SparseRows

if TYPE_CHECKING:
    from dragonlite.runtime.job import Job

# Bindings kept for each executable. One takes a few kilobytes, and a millisecond to make again.
_KEPT_BINDINGS = 128

NO_CONSTANTS = Constants()
_SHAPE = operator.attrgetter("shape")


class Alarm(NamedTuple):
    """A check of indices whose result has not been read yet."""

    #: Holds the worst bad index of a run, or NO_FAULT.
    storage: Storage
    error: Callable[[float], BadIndexError]


class Ran(NamedTuple):
    """One run of a program, as the `journal` records it."""

    call: Call
    #: For each update that went to a second buffer, the copy that would make it the input again.
    handovers: list[Transfer]
    alarms: list[Storage]


#: While this is set to a list, each run of a program is appended, so that a step can be repeated.
journal: ContextVar[list[Ran] | None] = ContextVar("journal", default=None)


class _Bound(NamedTuple):
    """One part's program, for one size."""

    run: Run
    #: The shapes of its outputs, its updates, its alarms and then the bytes that it saves.
    shapes: list[tuple[int, ...]]


class Binding(NamedTuple):
    """The sizes for one set of input shapes, and the programs that are bound to them."""

    sizes: Sizes
    #: Each part's program, by the part's number. It is bound when it first runs.
    programs: dict[int, _Bound]


class _Choice(NamedTuple):
    """The image and the binding that serve a `call`: a back end, input shapes, constant shapes."""

    call: tuple[Backend, Shapes, Shapes]
    #: Whether later such calls can reuse it. If not, they count towards a new size class.
    is_final: bool
    loaded: _LoadedImage
    binding: Binding


class Saved(NamedTuple):
    """What a run of the first part leaves for the second."""

    loaded: _LoadedImage
    binding: Binding
    #: Snapshots of the inputs and outputs that the second part reads, and `intermediates`.
    taken: list[Storage]
    #: The activations that were saved, as bytes in whatever layout the kernels chose.
    intermediates: list[Storage]


class Executable:
    """Runs a `Job`: its first part when called, and its second, if it has one, on `resume`.

    The job is made only if the cache lacks its image. `key` stands for the job there; without one,
    its fingerprint does. With a key come the `examples`, the shapes that its graph is built for.
    Sizes that are far from those get an image of their own. What depends only on the constants is
    prepared once, and kept until one of them changes. After an exception the results and the
    updated inputs hold anything; a `Checkpoint` undoes that.
    """

    def __init__(self, make_job: Callable[[], Job], key: str | None = None, examples: Shapes = ()):
        self._make_job, self._key, self._examples = make_job, key, examples
        self._classes: SizeClasses | None = None
        self._loaded: dict[tuple[Backend, Shapes], _LoadedImage] = {}
        self._last: _Choice | None = None

    @cached_property
    def job(self) -> Job:
        return self._make_job()

    def _choose(self, backend: Backend, shapes: Shapes, constants: Shapes) -> _Choice:
        """Pick the image for these shapes, and bind it. Shapes that do not fit raise, uncounted."""
        if (classes := self._classes) is None:
            self._examples = self._examples if self._key else self.job.examples
            classes = SizeClasses(shapes if is_far(shapes, self._examples) else self._examples)
        loaded = self._load(backend, classes.nearest(shapes), shapes, constants)
        binding, self._classes = loaded.bind(shapes + constants), classes
        is_final = backend.name == "reference" or classes.has_class(shapes)
        if not is_final:
            classes.note_call(shapes)
        return _Choice((backend, shapes, constants), is_final, loaded, binding)

    def _load(
        self, backend: Backend, typical: Shapes, shapes: Shapes, constants: Shapes
    ) -> _LoadedImage:
        special = None if typical is self._examples else typical

        def compiled() -> Image:
            self.sizes_for(shapes + constants)  # a misfit raises now, and not after a long wait
            return self.job.compile(
                backend, self.sizes_for(special + constants) if special else None
            )

        if (backend, typical) not in self._loaded:
            with collector_paused():
                name = backend.identity and (self._key or self.job.fingerprint())
                key = cache.key_of("image", backend.identity, name, special) if name else None
                image = cache.recalled(key, compiled)
            for precision in image.unhonoured:
                warn_of_float32(precision, "this CPU" if backend.name == "cpu" else "the GPU")
            self._loaded[backend, typical] = _LoadedImage(
                backend, image, special and special + constants
            )
        return self._loaded[backend, typical]

    def compile_again(self, backend: Backend) -> Image:
        """The last call's image, with its plans, which the cache does not keep."""
        typical = self._last.loaded.typical if self._last else None
        return self.job.compile(backend, self.sizes_for(typical) if typical else None)

    def release_prepared_weights(self) -> None:
        for loaded in self._loaded.values():
            loaded.weights.release()

    def sizes_for(self, shapes: Shapes) -> Sizes:
        """The values of the job's own symbols, for inputs and constants of these shapes."""
        interface = self.job.interface
        return interface.binder.bind(shapes, interface.names)

    @property
    def last_sizes(self) -> Sizes | None:
        return self.sizes_for(self._last.call[1] + self._last.call[2]) if self._last else None

    def __call__(
        self,
        backend: Backend,
        sources: Sequence[Storage],
        results: Sequence[Storage],
        constants: Constants = NO_CONSTANTS,
        alarms: list[Alarm] | None = None,
        recycled: Sequence[Storage] = (),
    ) -> Saved | None:
        """Run the first part. `sources` hold its inputs; `results` are resized to take its outputs.

        A bad index raises, unless there is a list of `alarms` for the caller to look at later.
        What is saved for a second part goes into `recycled`, an earlier run's intermediates.
        """
        shapes, last = tuple(map(_SHAPE, sources)), self._last
        if not (last and last.is_final and last.call == (backend, shapes, constants.shapes)):
            last = self._last = self._choose(backend, shapes, constants.shapes)
        _, _, loaded, binding = last
        runner, prepared = loaded.runners[0], loaded.weights(constants)
        if len(loaded.runners) == 1:
            runner.run(binding, sources, results, (), prepared)
            if runner.alarms:
                runner.report(binding.sizes, alarms)
            return None

        keeps, takes = runner.program.ports.keeps, loaded.runners[1].program.ports.takes
        kept = list(recycled[: len(keeps)])
        kept += [Storage((0,), np.uint8) for _ in keeps[len(kept) :]]
        taken = [sources[number].snapshot() for number in takes if number < len(sources)]
        targets = runner.run(binding, sources, results, kept, prepared)
        runner.report(binding.sizes, alarms)
        for number in takes[len(taken) :]:
            own = number - len(sources) >= len(runner.part.outputs)
            target = targets[number - len(sources)]
            taken.append(target if own else target.snapshot())
        return Saved(loaded, binding, taken, kept)

    def resume(self, saved: Saved, sources: Sequence[Storage], results: Sequence[Storage]) -> None:
        """Run the second part, any number of times. It gives `sources` the shapes that it needs."""
        binding, runner = saved.binding, saved.loaded.runners[1]
        for source, shape in zip(sources, runner.part.inputs, strict=True):
            source.resize(binding.sizes.shape(shape))
        taken = Unchanging([storage.memory for storage in saved.taken])
        runner.run(binding, sources, results, (), taken)
        runner.report(binding.sizes, None)


class _LoadedImage:
    """An image, with what one executable needs of its own to run it."""

    def __init__(self, backend: Backend, image: Image, typical: Shapes | None):
        #: The shapes that its kernels were chosen for, unless those are the graph's examples.
        self.typical = typical
        self._interface = image.interface
        count = len(image.interface.parts)
        self.runners = [_PartRunner(backend, image, number) for number in range(count)]
        takes = self.runners[0].program.ports.takes
        self.weights = PreparedWeights(backend, image.programs[:-count], takes)
        self._bindings: Recent[Shapes, Binding] = Recent(_KEPT_BINDINGS)

    def bind(self, shapes: Shapes) -> Binding:
        """Raises `ShapeError` if the graph cannot take inputs and constants of these shapes."""
        binder, names, _ = self._interface
        return self._bindings.find(shapes, lambda: Binding(binder.bind(shapes, names), {}))


class _PartRunner:
    """Runs one part of an image."""

    def __init__(self, backend: Backend, image: Image, number: int):
        parts = image.interface.parts
        self._backend, self._number = backend, number
        self.part, self.program = parts[number], image.programs[number - len(parts)]
        self.alarms = [Storage((), np.float32) for _ in self.part.checks]
        #: For each sparse output, the indices and the values of its rows, and what scatters those.
        self._rows: dict[int, tuple[Storage, Storage, Scatter]] = {}

    def _bind(self, binding: Binding) -> _Bound:
        sizes = binding.sizes
        shapes = [sizes.shape(shape) for shape in self.part.outputs]
        shapes += [(sizes(nbytes),) for nbytes in self.program.ports.keeps]
        bound = binding.programs[self._number] = _Bound(self.program.bind(sizes), shapes)
        return bound

    def run(
        self,
        binding: Binding,
        sources: Sequence[Storage],
        results: Sequence[Storage],
        kept: Sequence[Storage],
        taken: Unchanging,
    ) -> list[Storage]:
        """Run the part, and return all the storages that it wrote, in the program's order."""
        bound = binding.programs.get(self._number) or self._bind(binding)
        reads = list(map(Storage.for_reading, sources))
        targets = self._with_rows(results) if self.part.sparse else list(results)
        old_values = []  # held until the run ends, so that their memory is not handed out again
        for position, in_place in self.part.updated:
            source = sources[position]
            if in_place:
                source.for_updating()
            else:
                old_values.append(source.snapshot())
                reads[position] = old_values[-1].memory
            targets.append(source)
        targets += self.alarms
        targets += kept
        if not targets:  # as for a Split, or a Dropout that is not training
            return targets
        try:
            if list(map(_SHAPE, targets)) != bound.shapes:
                for target, shape in zip(targets, bound.shapes, strict=True):
                    target.resize(shape)
            writes = list(map(Storage.for_overwriting, targets))
            bound.run(reads, writes, taken)
        except MemoryError as error:
            for result in (*results, *kept):  # so that a smaller size finds room
                if not result.memory.lent:
                    result.clear()
            first = [source.shape for source in sources[:2]]
            reason = error.message if isinstance(error, LimitError) else error
            raise LimitError(
                f"inputs of shapes {first} need too much memory: {reason}",
                fix="use a smaller batch or smaller images",
            ) from None
        self._backend.runs += 1
        if (entries := journal.get()) is not None:
            moved = (position for position, in_place in self.part.updated if not in_place)
            handovers = [Transfer(sources[x].memory, reads[x], sources[x].nbytes) for x in moved]
            entries.append(Ran(Call(bound.run, reads, writes, taken), handovers, self.alarms))
        for number, shape in self.part.sparse:
            indices, values, scatter = self._rows[number]
            results[number].resize(shape)
            SparseRows(results[number], indices.snapshot(), values.snapshot(), scatter).leave()
        return targets

    def _with_rows(self, results: Sequence[Storage]) -> list[Storage]:
        """The storages to write for `results`, where a sparse one has its rows and indices."""
        targets = list(results)
        for number, shape in self.part.sparse:
            dtype = results[number].dtype
            if number not in self._rows:
                scatter = partial(
                    _scatter, Executable(partial(_scattering, shape, dtype)), self._backend
                )
                self._rows[number] = Storage((), np.int64), Storage((), dtype), scatter
            targets[number] = self._rows[number][1]
            targets.append(self._rows[number][0])
        return targets

    def report(self, sizes: Sizes, alarms: list[Alarm] | None) -> None:
        """Raise for a bad index of the last run, or add the checks to `alarms` to read later."""
        for check, storage in zip(self.part.checks, self.alarms, strict=True):
            if alarms is not None:
                alarms.append(Alarm(storage, partial(check.error, sizes=sizes)))
            elif (index := float(storage.read())) != NO_FAULT:
                raise check.error(index, sizes)


def _scattering(shape: tuple[int, ...], dtype: DType) -> Job:
    from dragonlite.runtime.job import scattering

    return scattering(shape, dtype)


def _scatter(
    program: Executable, backend: Backend, indices: Storage, values: Storage, target: Storage
) -> None:
    program(backend, [indices, values], [target])
