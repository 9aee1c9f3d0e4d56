"""Chooses the routine for each problem: the first of cuDNN, cuBLAS and ours that proves right."""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TypeVar

from dragonlite.backends.cuda.driver import INSTALL
from dragonlite.backends.cuda.gpu import Gpu, Pointer
from dragonlite.backends.cuda.libraries.cublas import Cublas
from dragonlite.backends.cuda.libraries.cudnn import Cudnn
from dragonlite.backends.cuda.libraries.im2col import im2col
from dragonlite.backends.cuda.libraries.loading import LibraryError
from dragonlite.backends.cuda.libraries.plain import Plain
from dragonlite.backends.cuda.libraries.problems import Convolution, Problem, Product, Routine
from dragonlite.backends.cuda.libraries.trial import Trial
from dragonlite.backends.cuda.settings import Settings
from dragonlite.core.dtypes import FLOAT32
from dragonlite.core.narrow import BFLOAT16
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
    """Call it while holding the GPU. Each library is loaded when it is first needed."""

    def __init__(self, gpu: Gpu):
        self._gpu = gpu
        self._loaded: dict[str, Cublas | Cudnn | None] = {}
        self.plain = functools.cache(functools.partial(Plain, gpu))
        self.routine = functools.lru_cache(_KEPT_CHOICES)(self._choose)
        self.fused = functools.lru_cache(_KEPT_CHOICES)(self._choose_fused)
        #: How many problems went to each kind of routine.
        self.chosen: Counter[str] = Counter()
        self._tried_bytes = 0

    def _trial(self, problem: Problem) -> Trial:
        self._tried_bytes += sum(problem.counts) * problem.dtype.itemsize
        return Trial(self._gpu, self.plain(problem.dtype), problem)

    def end_trials(self) -> None:
        """Give back their memory, whose sizes nothing else may ever ask for."""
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

    def _choose(self, problem: Problem, settings: Settings) -> Routine:
        if not all(problem.counts):  # libraries refuse empty tensors
            return self._zeros(problem)
        plain = self.plain(problem.dtype)
        trial = functools.cache(lambda: self._trial(problem))
        routine = None
        if isinstance(problem, Convolution):
            routine = self._from_cudnn(problem, settings, trial)
        if routine is None and (cublas := self.cublas(settings)):
            routine = (
                cublas.routine(problem, settings.precision)
                if isinstance(problem, Product)
                else im2col(problem, plain, cublas, settings.precision)
            )
            try:
                trial().check(routine)
            except LibraryError as error:
                _report("cuBLAS", cublas.version, problem, error)
                routine = None
        routine = routine or plain.routine(problem)
        self.chosen[routine.name] += 1
        return routine

    def _choose_fused(self, problem: Convolution, settings: Settings) -> Routine | None:
        """None if cuDNN has no plan for the convolution with its bias and ReLU."""
        if not all(problem.counts):
            return None
        trial = functools.cache(lambda: self._trial(problem))
        if routine := self._from_cudnn(problem, settings, trial):
            self.chosen["cuDNN with bias and ReLU"] += 1
        return routine

    def _from_cudnn(
        self, problem: Convolution, settings: Settings, trial: Callable[[], Trial]
    ) -> Routine | None:
        """It is no fault if cuDNN has no plan, as for some shapes in exact float32."""
        cudnn = self.cudnn(settings) if problem.dtype in (FLOAT32, BFLOAT16) else None
        if cudnn is None:
            return None
        # Timings vary, and so would the choice.
        work = math.prod(problem.y) * math.prod(problem.w[1:])
        timed = work >= TIMED_FROM and not settings.deterministic
        try:
            offers = cudnn.routines(problem, settings)
            routines = list(itertools.islice(offers, _TIMED_PLANS if timed else 1))
        except LibraryError:
            return None
        good = []
        for routine in routines:
            try:
                trial().check(routine)
                if not problem.bias_relu or trial().keeps_nans(routine):
                    good.append(routine)
            except LibraryError as error:
                _report("cuDNN", cudnn.version, problem, error)
        return min(good, key=trial().milliseconds) if len(good) > 1 else next(iter(good), None)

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
