"""The processes that mpiexec started, as ranks. This needs the `mpi` extra."""

from __future__ import annotations

import functools
import json
import os
import platform
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from types import TracebackType
from typing import Any

from dragonlite.backends.base import Accelerator, Backend, Communicator
from dragonlite.base.cgroups import core_quotas
from dragonlite.core.memory import Array
from dragonlite.errors import DeviceError, fall_back
from dragonlite.runtime.ranks import ALONE, Ranks

INSTALL = (
    'run pip install ".[mpi]" in the DragonLite checkout, '
    "and pip install mpich if this machine has no MPI"
)
# How launchers tell a process the size of its job: MPICH and its kin, Open MPI, MVAPICH.
_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")
# An abort drops the output that the launcher has not passed on yet.
_SECONDS_TO_FORWARD = 0.3


def launched_size() -> int:
    """How many processes a launcher started along with this one, or 1."""
    sizes = [os.environ.get(name, "") for name in _SIZE_VARIABLES]
    if "PMIX_RANK" in os.environ:  # Slurm's srun --mpi=pmix
        sizes.append(os.environ.get("SLURM_STEP_NUM_TASKS", ""))
    return next((int(size) for size in sizes if size.isdecimal()), 1)


@functools.cache
def world() -> Ranks:
    """Starts MPI, which waits for every rank to do the same. With no launcher it needs no MPI."""
    if (size := launched_size()) <= 1:
        return ALONE
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:  # RuntimeError: it found no MPI library
        reason = str(error).partition("\n")[0]
        raise DeviceError(
            f"this is one of {size} ranks, but mpi4py cannot be imported ({reason})", fix=INSTALL
        ) from None
    if MPI.COMM_WORLD.size != size:
        raise DeviceError(
            f"{size} ranks were started, but MPI sees {MPI.COMM_WORLD.size}",
            fix="use the mpiexec that belongs to the MPI library that mpi4py loads",
        )
    ranks = MpiRanks(MPI)
    ranks.abort_on_uncaught_errors()
    return ranks


def has_started() -> bool:
    return bool(world.cache_info().currsize)


def share_of_cores(mine: Sequence[int], neighbours: Sequence[Sequence[int]]) -> int:
    """How many threads a rank should run on the cores in `mine`.

    `neighbours` has the cores of each rank on this machine, which a launcher may have bound.
    """
    rivals = sum(not set(mine).isdisjoint(cores) for cores in neighbours)
    return max(len(mine) // rivals, 1)


class MpiRanks(Ranks):
    """The processes of MPI's world. Their gradients go through NCCL where that can join them."""

    def __init__(self, mpi: Any):
        self._mpi, self._world = mpi, mpi.COMM_WORLD
        self.rank, self.size = self._world.rank, self._world.size
        affinity = getattr(os, "sched_getaffinity", None)
        cores = sorted(affinity(0) if affinity else range(os.cpu_count() or 1))
        places = [json.loads(x) for x in self.gather(json.dumps([platform.node(), cores]).encode())]
        here = [rank for rank, (machine, _) in enumerate(places) if machine == platform.node()]
        #: This rank's number among those on its machine, and how many those are.
        self.local_rank, self.local_size = here.index(self.rank), len(here)
        threads = share_of_cores(cores, [places[rank][1] for rank in here])
        threads = min([threads, *(max(int(x / len(here)), 1) for x in core_quotas(Path("/")))])
        if not os.environ.get("DRAGONLITE_NUM_THREADS"):
            os.environ["DRAGONLITE_NUM_THREADS"] = str(threads)
        self._communicators: dict[Backend, Communicator | None] = {}

    def add_up(self, array: Array) -> None:
        self._world.Allreduce(self._mpi.IN_PLACE, array)

    def communicator(self, backend: Backend) -> Communicator | None:
        if backend not in self._communicators:
            self._communicators[backend] = self._between_gpus(backend)
        return self._communicators[backend]

    def _between_gpus(self, backend: Backend) -> Communicator | None:
        """NCCL, if every rank has it and a GPU of its own."""
        gpu = backend if isinstance(backend, Accelerator) else None
        name = gpu.peer_name() if gpu else ""
        names = self.gather(f"{platform.node()} {name}".encode() if name else b"")
        if gpu and all(names) and len(set(names)) == self.size:
            job = self.gather(b"" if self.rank else gpu.new_job())[0]
            return gpu.join(job, self.rank, self.size)
        if gpu:
            fall_back(
                "some ranks share a GPU" if all(names) else "not every rank has a GPU and NCCL",
                "gradients go through host memory and MPI",
                "give each rank a GPU of its own; for NCCL, "
                'run pip install ".[cuda13]" in the DragonLite checkout '
                '(or ".[cuda12]", for an older driver)',
            )
        return None

    def abort(self, status: int = 1) -> None:
        """End the whole job. The other ranks would wait for this one for ever."""
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()
        time.sleep(_SECONDS_TO_FORWARD)
        self._world.Abort(status)

    def abort_on_uncaught_errors(self) -> None:
        show = sys.excepthook

        def hook(
            kind: type[BaseException], error: BaseException, trace: TracebackType | None
        ) -> None:
            try:
                error.add_note(f"on rank {self.rank} of {self.size}")
                show(kind, error, trace)
            finally:
                self.abort()

        sys.excepthook = hook
