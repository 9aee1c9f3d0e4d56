"""Prepared weights: what is computed from constants alone, such as packed filters."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from weakref import WeakValueDictionary

import numpy as np
import xxhash

from dragonlite.backends.base import Accelerator, Backend, Program, Run
from dragonlite.base import cache, cache_files
from dragonlite.base.turns import Turn
from dragonlite.core.constants import Constants
from dragonlite.core.memory import Array, Memory, Unchanging, aligned_zeros, side_by_side
from dragonlite.core.sizes import Sizes

_NO_SIZES = Sizes({})


class _Prepared:
    """The results of one recipe, and the versions of the weights that they were made from."""

    def __init__(self, program: Program):
        self.memories = [Memory(_NO_SIZES(nbytes)) for nbytes in program.ports.keeps]
        self.versions: list[int | None] | None = None


#: Keyed by the back end, the recipe and the weights' memories. So all plans of a net, and nets that
#: share weights, hold one copy between them, for as long as any of them uses it.
_shared: WeakValueDictionary[Hashable, _Prepared] = WeakValueDictionary()
_turn = Turn()


class PreparedWeights:
    """Gives a program the constants and the prepared weights that it takes."""

    def __init__(self, backend: Backend, preparations: Sequence[Program], takes: Sequence[int]):
        self._backend, self._preparations, self._takes = backend, preparations, takes
        self._runs: dict[int, Run] = {}
        self._held: list[_Prepared] = []
        self._last: tuple[Constants | None, Unchanging] = None, Unchanging()

    def __call__(self, constants: Constants) -> Unchanging:
        last, taken = self._last
        if last is not constants:
            with _turn.lock:
                self._held = [self._find(program, constants) for program in self._preparations]
                self._refresh(constants)
            offered = constants.memories + [x for entry in self._held for x in entry.memories]
            taken = Unchanging([offered[number] for number in self._takes])
            self._last = constants, taken
        return taken

    def release(self) -> None:
        self._last, self._held = (None, Unchanging()), []

    def _find(self, program: Program, constants: Constants) -> _Prepared:
        sources = [constants.memories[number] for number in program.ports.takes]
        key = self._backend, program.ports.recipe, *sources
        return _shared.get(key) or _shared.setdefault(key, _Prepared(program))

    def _refresh(self, constants: Constants) -> None:
        stale: dict[_Prepared, tuple[int, list[int | None]]] = {}
        for number, (program, entry) in enumerate(zip(self._preparations, self._held, strict=True)):
            versions = [constants.versions[source] for source in program.ports.takes]
            if entry.versions != versions:
                entry.versions, stale[entry] = None, (number, versions)
        if not stale:
            return
        key = self._key([self._preparations[number] for number, _ in stale.values()], constants)
        if key and (content := cache_files.load(key)) is not None:
            _place(stale, _writable(content))
        else:
            if not isinstance(self._backend, Accelerator):
                _place([x for x in stale if all(y.untouched for y in x.memories)])
            for entry, (number, _) in stale.items():
                self._run(number, entry, constants)
            self._backend.synchronize()  # work that only waits in a queue is lost on Ctrl-C
            if key:
                cache_files.save(key, [x.host(False).data for y in stale for x in y.memories])
        for entry, (_, versions) in stale.items():
            entry.versions = versions

    def _run(self, number: int, entry: _Prepared, constants: Constants) -> None:
        program = self._preparations[number]
        if number not in self._runs:
            self._runs[number] = program.bind(_NO_SIZES)
        sources = [constants.memories[source] for source in program.ports.takes]
        self._runs[number]((), entry.memories, Unchanging(sources))

    def _key(self, programs: Sequence[Program], constants: Constants) -> str | None:
        """The cache key of the `programs`' results; None unless the weights are as in a file."""
        ports = [program.ports for program in programs]
        numbers = [number for each in ports for number in each.takes]
        sources = [constants.memories[number] for number in numbers]
        as_loaded = [x.loaded_version for x in sources] == [constants.versions[n] for n in numbers]
        if not (as_loaded and self._backend.identity):
            return None
        contents = [xxhash.xxh3_128_digest(x.host(write=False)[: x.nbytes].data) for x in sources]
        return cache.key_of("prepared", self._backend.identity, [x.recipe for x in ports], contents)


def _writable(content: memoryview) -> Array:
    if not content.readonly:
        return np.frombuffer(content, np.uint8)
    block = aligned_zeros(len(content))  # it was too small to be mapped
    block.data[:] = content
    return block


def _place(entries: Collection[_Prepared], block: Array | None = None) -> None:
    """Give the entries new memories, which lie one after the other in `block` or in a new one."""
    placed = iter(side_by_side([x.nbytes for entry in entries for x in entry.memories], block))
    for entry in entries:
        entry.memories = [next(placed) for _ in entry.memories]
