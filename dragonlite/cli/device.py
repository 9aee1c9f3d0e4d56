"""Chooses the device from `--gpu`, or else from a solver's `solver_mode`."""

from __future__ import annotations

import warnings

from dragonlite.caffe.engine import mode
from dragonlite.caffe.solving.settings import SolverSettings
from dragonlite.cli.flags import comma_list
from dragonlite.cli.job import start_ranks
from dragonlite.cli.messages import note
from dragonlite.errors import DeviceError, blaming
from dragonlite.runtime import mpi
from dragonlite.runtime.devices import gpu_count, require_gpu


def choose_device(gpu: str, solver: SolverSettings | None = None) -> None:
    """Select the device that `--gpu` names, or else that of the solver's `solver_mode`.

    A missing GPU is an error for `--gpu`, whereas `solver_mode: GPU` falls back to the CPU. In
    training, the ranks on one machine take its GPUs in turn.
    """
    ranks = mpi.world() if solver else None
    turn = ranks.local_rank if isinstance(ranks, mpi.MpiRanks) else 0
    if gpu:
        indices = _demanded_gpus(gpu, several=solver is not None)
        if len(indices) > 1 and not isinstance(ranks, mpi.MpiRanks):
            start_ranks(len(indices))
        _use_gpu(indices[turn % len(indices)])
    # The schema's default is GPU, but Caffe's command heeds the field only where it is written.
    elif solver is not None and solver.proto.HasField("solver_mode"):
        if solver.proto.solver_mode == solver.proto.GPU:
            with blaming(solver.source.child("solver_mode").origin()):
                first = [*solver.proto.more_device_id, 0][0]
                first = solver.proto.device_id if solver.proto.HasField("device_id") else first
                _use_gpu((first + turn) % max(gpu_count(), 1) if turn else first)
        else:
            mode.set_mode_cpu()
    device = mode.chosen_device()
    others = {"gpu": f"Using GPUs {device.index}", "reference": "Use the NumPy reference."}
    note(others.get(device.kind, "Use CPU."))


def _use_gpu(index: int) -> None:
    mode.set_device(index)
    mode.set_mode_gpu()


def gpu_indices(flag: str) -> list[int]:
    """The GPUs that `--gpu` names. With none, "all" gives GPU 0, whose error then says why."""
    ids = comma_list(flag)
    if ids == ["all"]:
        return list(range(max(gpu_count(), 1)))
    if ids and all(map(str.isdecimal, ids)):
        return list(map(int, ids))
    raise DeviceError(f"--gpu is {flag!r}", fix="give a GPU's number, such as 0, or 'all'")


def _demanded_gpus(flag: str, several: bool) -> list[int]:
    indices = gpu_indices(flag)
    if len(indices) > 1 and not several:
        del indices[1:]
        warnings.warn(f"only training uses several GPUs; this uses {indices[0]}", stacklevel=1)
    try:
        for index in indices:
            require_gpu(index)
    except DeviceError as error:
        error.fix = f"{error.fix}; or leave out --gpu"
        raise
    return indices
