"""A solver's snapshots as files: writing, reading, finding and deleting them."""

from __future__ import annotations

import os
import re
import tempfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

from dragonlite.base.files import StrPath, missing_file
from dragonlite.base.temporary import temporary_name
from dragonlite.caffe.engine.net import Net, engine_of
from dragonlite.caffe.engine.transfer import save_caffemodel, save_hdf5
from dragonlite.caffe.formats.hdf5_weights import read_hdf5_state, write_hdf5_state
from dragonlite.caffe.formats.weights import (
    SolverState,
    is_hdf5,
    read_solverstate,
    write_solverstate,
)
from dragonlite.caffe.solving import run_state
from dragonlite.caffe.solving.settings import SolverSettings
from dragonlite.core.storage import Storage
from dragonlite.errors import FileError, FormatError, MissingFileError, Origin, blaming, caution
from dragonlite.proto import Message

_CHUNK_BYTES = 1 << 20


class Snapshot(NamedTuple):
    path: str
    state: SolverState
    #: Its `RunState`, which Caffe's own files lack.
    run: Message | None
    #: Where its caffemodel is now, if it names one.
    weights: str
    #: Whether `weights` has the checksum that `run` recorded. True if there is none to compare.
    paired: bool


def check_writable(settings: SolverSettings) -> None:
    """Raise if snapshots cannot be written, so that this shows before hours of training."""
    folder = os.path.dirname(settings.snapshot_prefix) or "."
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, ValueError) as error:  # ValueError: a NUL in the name
        reason = getattr(error, "strerror", error)
        message = f"snapshots cannot be written in {os.path.abspath(folder)}: {reason}"
        raise settings.error(
            "snapshot_prefix", message, "create the folder, or change snapshot_prefix"
        ) from None


def save(
    settings: SolverSettings,
    label: str,
    net: Net,
    state: SolverState,
    run: Message,
    note: Callable[[str], None],
) -> None:
    """Write a snapshot. The solverstate is written last, so a snapshot that has one is whole."""
    p, layers = settings.proto, engine_of(net).layers
    hdf5 = p.snapshot_format == p.HDF5
    kind, suffix = ("HDF5", ".h5") if hdf5 else ("binary proto", "")
    stem = f"{settings.snapshot_prefix}_{label}"
    weights_file, state_file = f"{stem}.caffemodel{suffix}", f"{stem}.solverstate{suffix}"
    note(f"Snapshotting to {kind} file {weights_file}")
    with _put_back_on_failure(weights_file):
        if hdf5:
            save_hdf5(layers, weights_file, p.snapshot_diff)
        else:
            save_caffemodel(layers, engine_of(net).name, weights_file, p.snapshot_diff)
        note(f"Snapshotting solver state to {kind} file {state_file}")
        run.weights_crc32 = _checksum(weights_file)
        state.learned_net, state.run_state = weights_file, run.SerializeToString()
        (write_hdf5_state if hdf5 else write_solverstate)(state_file, state)


@contextmanager
def _put_back_on_failure(path: str) -> Iterator[None]:
    """Restore the old caffemodel at `path` if the block cannot write a file.

    The old solverstate is then still there, and needs the weights that were written with it.
    """
    target, spare = os.path.realpath(path), ""
    with ExitStack() as stack:
        with suppress(OSError):  # there is no old file, or the disk has no hard links
            spare = stack.enter_context(temporary_name(target))
            os.link(target, spare)
        try:
            yield
        except FileError:
            with suppress(OSError):
                os.replace(spare, target)
            raise


def _checksum(path: str) -> int:
    checksum = 0
    try:
        with open(path, "rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                checksum = zlib.crc32(chunk, checksum)
    except (FileNotFoundError, ValueError):
        raise missing_file(path, "caffemodel") from None
    except OSError as error:
        fix = "check the file's permissions"
        raise FileError(f"cannot read the caffemodel {path!r}: {error.strerror}", fix=fix) from None
    return checksum


def read(state_file: StrPath) -> Snapshot:
    path = os.fspath(state_file)
    state = read_hdf5_state(path) if is_hdf5(path) else read_solverstate(path)
    with blaming(Origin(path)):
        if not all(0 <= count < 2**31 for count in (state.iteration, state.current_step)):
            message = f"its iteration is {state.iteration} and its step {state.current_step}"
            raise FormatError(message, fix="copy it again, or use an earlier one")
        run = run_state.parse(state.run_state) if state.run_state else None
        if not (named := state.learned_net):
            return Snapshot(path, state, run, "", paired=False)
        # Snapshots get moved to other folders and machines, as a pair.
        beside = os.path.join(os.path.dirname(path), os.path.basename(named))
        present = [name for name in dict.fromkeys([named, beside]) if os.path.isfile(name)]
        if not present:
            raise missing_file(named, "caffemodel")
        paired = (name for name in present if run is None or _checksum(name) == run.weights_crc32)
        weights = next(paired, None)
    return Snapshot(path, state, run, weights or present[0], weights is not None)


def load(snapshot: Snapshot, net: Net, history: Sequence[Storage]) -> None:
    state = snapshot.state
    stored, needed = [a.size for a in state.history], [s.read().size for s in history]
    if stored != needed:
        raise FormatError(
            f"its history has {len(stored)} arrays of {sum(stored)} numbers in all, but "
            f"this solver needs {len(needed)} of {sum(needed)}",
            origin=Origin(snapshot.path),
            fix="resume with the net and solver type that wrote it, or load only its .caffemodel",
        )
    if snapshot.weights:
        net.copy_from(snapshot.weights)
        if not snapshot.paired:
            caution(f"{snapshot.weights} has changed since {snapshot.path} was written with it")
    for storage, values in zip(history, state.history, strict=True):
        storage.write(values.reshape(storage.shape))


def _numbered(settings: SolverSettings) -> list[tuple[int, str]]:
    """The files of the solver's snapshots, with their iterations, from the latest down."""
    folder, name = os.path.split(settings.snapshot_prefix)
    pattern = re.compile(rf"{re.escape(name)}_iter_([0-9]+)\.(caffemodel|solverstate)(\.h5)?")
    try:
        matches = filter(None, map(pattern.fullmatch, os.listdir(folder or ".")))
    except OSError as error:
        message = f"cannot look for snapshots in {os.path.abspath(folder)}: {error.strerror}"
        raise FileError(message, fix="create the folder, or change snapshot_prefix") from None
    return sorted(((int(x[1]), os.path.join(folder, x[0])) for x in matches), reverse=True)


def _is_state(path: str) -> bool:
    return path.removesuffix(".h5").endswith(".solverstate")


def newest(settings: SolverSettings) -> Snapshot | None:
    """The whole snapshot with the highest iteration. Damaged ones are named in a warning."""
    for path in (path for _, path in _numbered(settings) if _is_state(path)):
        try:
            snapshot = read(path)
        except run_state.NewerVersionError:
            raise
        except (FormatError, MissingFileError) as error:
            problem = error.message
        else:
            if snapshot.paired:
                return snapshot
            problem = "its caffemodel is not the one that was written with it"
        caution(f"passing over the snapshot {path}: {problem}")
    return None


def prune(settings: SolverSettings, iteration: int, count: int) -> None:
    """Keep the last `count` snapshots up to `iteration`. Later ones are another run's, and stay."""
    files = [(number, path) for number, path in _numbered(settings) if number <= iteration]
    kept = list(dict.fromkeys(number for number, path in files if _is_state(path)))[:count]
    for number, path in files:  # each solverstate goes before its weights
        if number not in kept:
            with suppress(OSError):
                os.remove(path)
