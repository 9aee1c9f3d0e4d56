"""Saving a solver's weights and history, and resuming from them."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Sequence

from dragonlite.caffe.hdf5_files import is_hdf5
from dragonlite.caffe.hdf5_weights import read_hdf5_state, write_hdf5_state
from dragonlite.caffe.net import Net
from dragonlite.caffe.solving.settings import SolverSettings
from dragonlite.caffe.transfer import save_caffemodel, save_hdf5
from dragonlite.caffe.weights import SolverState, read_solverstate, write_solverstate
from dragonlite.errors import FormatError, Origin
from dragonlite.files import StrPath
from dragonlite.graph.storage import Storage


def check_writable(settings: SolverSettings) -> None:
    """Better now than after hours of training."""
    folder = os.path.dirname(settings.snapshot_prefix) or "."
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        message = f"snapshots cannot be written in {os.path.abspath(folder)}: {error.strerror}"
        raise settings.error(
            "snapshot_prefix", message, "create the folder, or change snapshot_prefix"
        ) from None


def save(
    settings: SolverSettings,
    net: Net,
    history: Sequence[Storage],
    iteration: int,
    current_step: int,
    note: Callable[[str], None],
) -> None:
    check_writable(settings)
    p, layers = settings.proto, net._assembly.layers
    hdf5 = p.snapshot_format == p.HDF5
    kind, suffix = ("HDF5", ".h5") if hdf5 else ("binary proto", "")
    stem = f"{settings.snapshot_prefix}_iter_{iteration}"
    weights_file, state_file = f"{stem}.caffemodel{suffix}", f"{stem}.solverstate{suffix}"
    note(f"Snapshotting to {kind} file {weights_file}")
    if hdf5:
        save_hdf5(layers, weights_file, p.snapshot_diff)
    else:
        save_caffemodel(layers, net._name, weights_file, p.snapshot_diff)
    note(f"Snapshotting solver state to {kind} file {state_file}")
    arrays = [storage.read() for storage in history]
    write_state = write_hdf5_state if hdf5 else write_solverstate
    write_state(state_file, SolverState(iteration, weights_file, arrays, current_step))


def restore(path: StrPath, net: Net, history: Sequence[Storage]) -> SolverState:
    state = read_hdf5_state(path) if is_hdf5(path) else read_solverstate(path)
    stored, needed = [a.size for a in state.history], [s.read().size for s in history]
    if stored != needed:
        raise FormatError(
            f"its history has {len(stored)} arrays of {sum(stored)} numbers in all, but "
            f"this solver needs {len(needed)} of {sum(needed)}",
            origin=Origin(os.fspath(path)),
            fix="resume with the net and solver type that wrote it, or load only its .caffemodel",
        )
    if weights := state.learned_net:
        # Snapshots get moved to other folders and machines, as a pair.
        beside = os.path.join(os.path.dirname(path), os.path.basename(weights))
        net.copy_from(beside if not os.path.exists(weights) and os.path.exists(beside) else weights)
    for storage, values in zip(history, state.history, strict=True):
        storage.write(values.reshape(storage.shape))
    return state
