"""pycaffe's calls for training on several GPUs, with the answers for one solver in one process."""

from __future__ import annotations

from typing import NoReturn

from dragonlite.errors import DeviceError


def has_nccl() -> bool:
    return False


def solver_count() -> int:
    return 1


def solver_rank() -> int:
    return 0


def set_solver_count(count: int) -> None:
    if count != 1:
        _refuse(f"a solver count of {count}")


def set_solver_rank(rank: int) -> None:
    if rank != 0:
        _refuse(f"a solver rank of {rank}")


def set_multiprocess(multiprocess: bool) -> None:
    """This says how several solvers are spread, so it changes nothing for one."""


class NCCL:
    """Scripts import this even where `has_nccl()` is false. Any use of it is refused."""

    def __init__(self, solver: object, uid: bytes | str):
        _refuse("NCCL")

    @staticmethod
    def new_uid() -> bytes:
        _refuse("NCCL")


def _refuse(what: str) -> NoReturn:
    raise DeviceError(
        f"{what} is for training on several GPUs, and DragonLite trains on one",
        fix="run one solver, and multiply its iter_size by the number of GPUs for the same batch",
    )
