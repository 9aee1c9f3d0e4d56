"""pycaffe's calls for training on several GPUs, with a process for each."""

from __future__ import annotations

from numbers import Integral
from typing import Protocol

from dragonlite.caffe.engine.mode import current_backend
from dragonlite.errors import ArgumentError
from dragonlite.runtime import mpi
from dragonlite.runtime.devices import from_backend
from dragonlite.runtime.ranks import ALONE, DeviceRanks, Ranks


class _Stated:
    count: int | None = None
    rank: int | None = None


_stated = _Stated()


def _started() -> Ranks:
    return mpi.world() if mpi.has_started() else ALONE


def has_nccl() -> bool:
    return bool(from_backend("cuda.nccl:available")())


def solver_count() -> int:
    """The count from `set_solver_count`, or else the number of MPI ranks that train together."""
    return _started().size if _stated.count is None else _stated.count


def solver_rank() -> int:
    return _started().rank if _stated.rank is None else _stated.rank


def set_solver_count(count: int) -> None:
    if not isinstance(count, Integral) or count < 1:
        raise ArgumentError(f"the solver count is {count!r}", fix="make it 1 or more")
    _stated.count = int(count)


def set_solver_rank(rank: int) -> None:
    if not isinstance(rank, Integral) or rank < 0:
        raise ArgumentError(f"the solver rank is {rank!r}", fix="number the ranks from 0")
    _stated.rank = int(rank)


def set_multiprocess(multiprocess: bool) -> None:
    """Does nothing, since each rank is always a process of its own."""


class _Solver(Protocol):
    def _join(self, ranks: Ranks) -> None: ...

    def _synchronize(self, again: bool) -> None: ...


class NCCL:
    """Joins `solver` to those of the other ranks, which give the same `uid`.

    Under mpiexec the ranks know each other, so it needs no `uid`, and no GPU.
    """

    def __init__(self, solver: _Solver, uid: bytes | str = b""):
        self._solver = solver
        solver._join(mpi.world() if mpi.launched_size() > 1 else _stated_ranks(uid))

    @staticmethod
    def new_uid() -> bytes:
        return bytes(from_backend("cuda.nccl:new_uid")())

    def bcast(self) -> None:
        """Give every rank the weights and the state of rank 0. The first step does so anyway."""
        self._solver._synchronize(again=True)


def _stated_ranks(uid: bytes | str) -> Ranks:
    rank, count = solver_rank(), solver_count()
    if rank >= count:
        message = f"the solver rank is {rank}, but the solver count is {count}"
        raise ArgumentError(message, fix="call set_solver_count, and number the ranks from 0")
    if count == 1:
        return ALONE
    if not uid or not isinstance(uid, bytes):
        raise ArgumentError(
            f"NCCL has no uid by which to find the other {count - 1} ranks",
            fix="give every rank the bytes from one call of NCCL.new_uid()",
        )
    return DeviceRanks(uid, rank, count, current_backend())
