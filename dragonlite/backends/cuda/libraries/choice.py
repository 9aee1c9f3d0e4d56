"""Chooses the routine for each problem: the first of cuDNN, cuBLAS and ours that proves right."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import TypeVar

from dragonlite.backends.cuda.driver import INSTALL
from dragonlite.backends.cuda.gpu import Gpu, Pointer
from dragonlite.backends.cuda.libraries.cublas import Cublas
from dragonlite.backends.cuda.libraries.cudnn import DATA_TYPES, Cudnn
from dragonlite.backends.cuda.libraries.im2col import im2col
from dragonlite.backends.cuda.libraries.loading import LibraryError
from dragonlite.backends.cuda.libraries.plain import Plain
from dragonlite.backends.cuda.libraries.problems import (
    Convolution,
    CudnnProblem,
    Engine,
    Problem,
    Product,
    Routine,
    has_bias,
)
from dragonlite.backends.cuda.libraries.trial import Trial
from dragonlite.backends.cuda.settings import Settings
from dragonlite.errors import fall_back

_Library = TypeVar("_Library", Cublas, Cudnn)

_KEPT_CHOICES = 4096
# A convolution with this many multiplications repays timing cuDNN's first few plans.
TIMED_FROM = 10**8
_TIMED_PLANS = 4
WORTH_RELEASING = 64 << 20


def _switch(name: str) -> str:
    return f"set DRAGONLITE_GPU_{name.upper()}=0 to do without {name}"


class Libraries:
    """A GPU's libraries, each loaded when first needed. Use it while holding the GPU."""

    def __init__(self, gpu: Gpu):
        self._gpu = gpu
        self._loaded: dict[str, Cublas | Cudnn | None] = {}
        self.plain = functools.cache(functools.partial(Plain, gpu))
        self.routine = functools.lru_cache(_KEPT_CHOICES)(self._choose)
        self.fused = functools.lru_cache(_KEPT_CHOICES)(self._choose_fused)
        #: How many problems went to each kind of routine.
        self.chosen: Counter[str] = Counter()
        #: What has passed a trial for each family of problems, and needs none at a new size: the
        #: routines of cuBLAS, and the engines of cuDNN.
        self._proven: set[Hashable] = set()
        self._engines: dict[Hashable, Engine | None] = {}
        self._tried_bytes = 0

    def _trial(self, problem: Problem) -> Trial:
        self._tried_bytes += sum(problem.counts) * problem.dtype.itemsize
        return Trial(self._gpu, self.plain(problem.dtype), problem)

    def end_trials(self) -> None:
        """Give back the trials' memory, whose sizes nothing else may ever ask for."""
        if self._tried_bytes >= WORTH_RELEASING:
            self._gpu.release_unused()
            self._tried_bytes = 0

    def _library(self, name: str, kind: type[_Library], instead: str) -> _Library | None:
        if name not in self._loaded:
            try:
                self._loaded[name] = kind(self._gpu)
            except LibraryError as error:
                fall_back(
                    f"{name} does not start: {error}", instead, f"{INSTALL}, or {_switch(name)}"
                )
                self._loaded[name] = None
        library = self._loaded[name]
        return library if isinstance(library, kind) else None

    def cublas(self, settings: Settings) -> Cublas | None:
        instead = "matrix products will run on much slower kernels"
        return self._library("cuBLAS", Cublas, instead) if settings.cublas else None

    def cudnn(self, settings: Settings) -> Cudnn | None:
        instead = "convolutions will use im2col, which is slower"
        return self._library("cuDNN", Cudnn, instead) if settings.cudnn else None

    def _choose(self, problem: Product | Convolution, settings: Settings) -> Routine:
        if not all(problem.counts):  # libraries refuse empty tensors
            return self._zeros(problem)
        routine = self._from_cudnn(problem, settings) if isinstance(problem, Convolution) else None
        if routine is None and isinstance(problem, Convolution) and not problem.channels_last:
            fallback = self._without_cudnn(replace(problem, channels_last=True), settings)
            routine = self.plain(problem.dtype).on_row_major(problem, fallback)
        routine = routine or self._without_cudnn(problem, settings)
        self.chosen[routine.name] += 1
        return routine

    def _choose_fused(self, problem: CudnnProblem, settings: Settings) -> Routine | None:
        """cuDNN's routine for what would otherwise take a kernel of ours, if it has one."""
        if routine := self._from_cudnn(problem, settings) if all(problem.counts) else None:
            name = "cuDNN with bias and ReLU" if has_bias(problem) else "cuDNN's attention"
            self.chosen[name] += 1
        return routine

    def _without_cudnn(self, problem: Product | Convolution, settings: Settings) -> Routine:
        plain = self.plain(problem.dtype)
        if not (cublas := self.cublas(settings)):
            return plain.routine(problem)
        routine = (
            cublas.routine(problem, settings.precision)
            if isinstance(problem, Product)
            else im2col(problem, plain, cublas, settings.precision)
        )
        if (proof := (routine.name, problem.family, settings)) not in self._proven:
            try:
                self._trial(problem).check(routine)
            except LibraryError as error:
                _report("cuBLAS", cublas.version, problem, error)
                return plain.routine(problem)
            self._proven.add(proof)
        return routine

    def _from_cudnn(self, problem: CudnnProblem, settings: Settings) -> Routine | None:
        """cuDNN's best routine. It is no fault if there is none, as for some exact convolutions."""
        cudnn = self.cudnn(settings) if problem.dtype in DATA_TYPES else None
        if cudnn is None:
            return None
        # The best engine is sought again when the work has grown or shrunk about eightfold.
        kind = problem.family, settings, problem.multiplications.bit_length() // 3
        if engine := self._engines.get(kind):
            with suppress(LibraryError):
                return cudnn.routine_with(problem, engine)
        # Timings vary, and so would the choice.
        timed = problem.multiplications >= TIMED_FROM and not settings.deterministic
        try:
            offers = list(islice(cudnn.routines(problem, settings), _TIMED_PLANS if timed else 1))
        except LibraryError:
            return None
        if not offers:
            return None
        trial, good = self._trial(problem), []
        for offer in offers:
            try:
                trial.check(offer)
                if not has_bias(problem) or trial.keeps_nans(offer):
                    good.append(offer)
            except LibraryError as error:
                _report("cuDNN", cudnn.version, problem, error)
        if not good:
            return None
        best = min(good, key=trial.milliseconds) if len(good) > 1 else good[0]
        self._engines[kind] = best.engine
        return best

    def _zeros(self, problem: Problem) -> Routine:
        def run(pointers: Sequence[Pointer], workspace: Pointer) -> None:
            self._gpu.fill(pointers[-1], 0, problem.counts[-1] * problem.dtype.itemsize)

        return Routine("plain", run)


def _report(name: str, version: int, problem: Problem, error: LibraryError) -> None:
    fall_back(
        f"{name} {version} fails on {problem}: {error}",
        "it will be computed in another way",
        f"install another version, or {_switch(name)}",
    )
