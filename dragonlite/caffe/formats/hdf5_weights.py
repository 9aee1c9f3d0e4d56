"""Caffe's HDF5 snapshots: `.caffemodel.h5` and `.solverstate.h5`."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dragonlite.base.files import StrPath
from dragonlite.base.limits import require_memory
from dragonlite.caffe.formats.hdf5_files import read_floats, reading_hdf5, writing_hdf5
from dragonlite.caffe.formats.stored_blob import StoredBlob
from dragonlite.caffe.formats.weights import Plateau, SolverState
from dragonlite.errors import FormatError

_RUN_STATE = "dragonlite_run_state"
_USES = "a .caffemodel.h5 holds weights; a .solverstate.h5 resumes training"


def read_hdf5_weights(path: StrPath) -> dict[str, dict[int, StoredBlob]]:
    """Each layer's parameters, by number. They are the datasets /data/<layer>/<number>."""
    layers: dict[str, dict[int, StoredBlob]] = {}

    def visit(name: str, node: Any) -> None:
        layer, _, number = name.rpartition("/")
        if _is_group(node):
            if not len(node):
                layers[name] = {}
        elif layer and number.isdecimal():
            layers.setdefault(layer, {})[int(number)] = StoredBlob(_numbers(node, path))

    with reading_hdf5(path) as file:
        _group(file, "data", path, "weights").visititems(visit)
    return layers


def write_hdf5_weights(
    path: StrPath, layers: Mapping[str, tuple[Sequence[StoredBlob], Collection[int]]], diffs: bool
) -> None:
    """Write a `.caffemodel.h5`.

    `layers` maps each name to the layer's blobs, and the numbers of those that it does not share
    with an earlier layer.
    """
    with writing_hdf5(path) as file:
        data = file.create_group("data")
        diff_group = file.create_group("diff") if diffs else None
        for name, (blobs, owned) in layers.items():
            parts = name.split("/")
            # A slash nests groups. Caffe would take an empty one for a parameter of the outer.
            if not blobs and (len(parts) > 1 or name in ("", ".")):
                continue
            if any(part in ("", ".") for part in parts) or _is_parameter_path(parts, layers):
                raise FormatError(
                    f"cannot write {os.fspath(path)!r}: {name!r} is no name for an HDF5 group",
                    fix="rename the layer, or save a binary caffemodel",
                )
            group = data.require_group(name)
            for index in sorted(owned):
                group[str(index)] = blobs[index].data
            if diff_group is not None:
                group = diff_group.require_group(name)
                for index, blob in enumerate(blobs):
                    group[str(index)] = blob.diff


def _is_parameter_path(
    parts: list[str], layers: Mapping[str, tuple[Sequence[StoredBlob], Collection[int]]]
) -> bool:
    """Whether a layer such as "a/0" would stand where a parameter of the layer "a" does."""
    outers = ((layers.get("/".join(parts[:i])), parts[i]) for i in range(1, len(parts)))
    return any(outer and part in map(str, range(len(outer[0]))) for outer, part in outers)


def read_hdf5_state(path: StrPath) -> SolverState:
    with reading_hdf5(path) as file:
        history = _group(file, "history", path, "a solver state")
        arrays = [_numbers(history[str(index)], path) for index in range(len(history))]
        iteration, step = (_member(file, name, "iu").item() for name in ("iter", "current_step"))
        weights = _member(file, "learned_net", "SO").item() if "learned_net" in file else b""
        run = _member(file, _RUN_STATE, "u").tobytes() if _RUN_STATE in file else b""
        state = SolverState(iteration, os.fsdecode(weights), arrays, step, run)
        if "minimum_loss" in file:
            lowest, since = (
                _member(file, "minimum_loss", "f"),
                _member(file, "iter_last_event", "iu"),
            )
            state.plateau = Plateau(lowest.item(), since.item())
        return state


def _member(file: Any, name: str, kinds: str) -> NDArray[Any]:
    """The values of the dataset `name`, whose NumPy kind must be among `kinds`."""
    dataset = file.get(name)
    if getattr(dataset, "shape", None) is None or dataset.dtype.kind not in kinds:
        raise FormatError(f"{file.filename!r} has no valid dataset {name!r}", fix=_USES)
    require_memory(dataset.nbytes, f"{name!r} in {file.filename!r}", "copy the file again")
    return np.asarray(dataset[()])


def write_hdf5_state(path: StrPath, state: SolverState) -> None:
    with writing_hdf5(path) as file:
        file["iter"] = np.array([state.iteration], np.int32)
        file["current_step"] = np.array([state.current_step], np.int32)
        if state.plateau != Plateau():
            file["minimum_loss"] = np.array([state.plateau.lowest_loss], np.float32)
            file["iter_last_event"] = np.array([state.plateau.since], np.int32)
        if state.learned_net:
            # Caffe reads a C string of fixed length, which must include its terminator.
            name = os.fsencode(state.learned_net)
            file["learned_net"] = np.array(name, f"S{len(name) + 1}")
        if state.run_state:
            file[_RUN_STATE] = np.frombuffer(state.run_state, np.uint8)
        history = file.create_group("history")
        for index, array in enumerate(state.history):
            history[str(index)] = array


def _is_group(node: Any) -> bool:
    return hasattr(node, "visititems")


def _group(file: Any, name: str, path: StrPath, content: str) -> Any:
    if not _is_group(file.get(name)):
        raise FormatError(
            f"{os.fspath(path)!r} does not hold {content}: it has no group {name!r}"
            f" among {list(file)}",
            fix=_USES,
        )
    return file[name]


def _numbers(dataset: Any, path: StrPath) -> NDArray[np.float32]:
    if getattr(dataset, "shape", None) is None or dataset.dtype.kind not in "biuf":
        raise FormatError(
            f"{dataset.name!r} in {os.fspath(path)!r} is not an array of numbers",
            fix="store each parameter as a float32 dataset",
        )
    return read_floats(dataset)
