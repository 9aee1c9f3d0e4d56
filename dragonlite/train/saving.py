"""Keeping the best weights of a run, and its curves."""

from __future__ import annotations

import contextlib
import math
import os
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from dragonlite.base.files import StrPath, atomic_write, missing_file, write_failure
from dragonlite.core.memory import Array
from dragonlite.errors import DTypeError, Error, FileError, FormatError, ShapeError, caution, warn
from dragonlite.nn.model import Model, paths_of
from dragonlite.nn.state_dicts import load_variable
from dragonlite.train.passes import records_of, require_model
from dragonlite.train.stepping import Optimizer, updater_of

_VERSION = 1
_CURVES = ("tl", "ta", "vl", "va")
# The weights come last: while they are in place, a move that was cut short is made again.
_FILES = (*(f"{name}.npy" for name in _CURVES), "weights")
_PREVIOUS = "previous_"
# What NumPy and zipfile raise on a damaged file, or on one of another kind.
_DAMAGE = (
    *(ValueError, TypeError, LookupError, EOFError, SyntaxError, RuntimeError, MemoryError),
    *(tokenize.TokenError, zipfile.BadZipFile, zlib.error),
)


class SaveManager:
    """Keeps a run's best weights and its curves of loss and accuracy.

    `root` is the start of five files' names: `weights`, `tl.npy`, `ta.npy`, `vl.npy`, `va.npy`. The
    lists `tl`, `ta`, `vl` and `va` hold each epoch's training and validation loss and accuracy.
    `state_dict` is a copy of the state when `vl` was lowest, by path, such as "conv1/weight".
    """

    def __init__(self, root: StrPath):
        self.root = os.fspath(root)
        self.tl: list[float] = []
        self.ta: list[float] = []
        self.vl: list[float] = []
        self.va: list[float] = []
        self.state_dict: dict[str, Array] | None = None
        self.lock = False
        #: Whether the files are this run's, since it has written or loaded them.
        self._owns_files = False

    def epoch(self) -> int:
        """The number of the coming epoch, from 1."""
        return len(self.tl) + 1

    def update(self, net: Model, tl: float, ta: float | None, vl: float, va: float | None) -> None:
        """Record an epoch. If the state or `vl` is not finite, record nothing until `refresh`."""
        require_model(net)
        values = list(map(_figure, (tl, ta, vl, va), _CURVES))
        vl = values[2]
        state = {path: x.get_value() for path, x in paths_of(net).items()}
        finite = math.isfinite(vl) and all(np.isfinite(x).all() for x in state.values())
        if self.lock or not finite:
            self.lock = True
            print("NaN in update. Locking. Call refresh() to reset")
            return
        if not self._owns_files:
            _set_aside(self.root, vl)
            self._owns_files = True
        curves = [[*getattr(self, name), x] for name, x in zip(_CURVES, values, strict=True)]
        if vl < min(self.vl, default=math.inf):
            _write_weights(f"{self.root}weights", state, curves)
            self.state_dict = state
        for name, value in zip(_CURVES, values, strict=True):
            getattr(self, name).append(value)
        for name, curve in zip(_CURVES, curves, strict=True):
            with atomic_write(f"{self.root}{name}.npy") as file:
                np.save(file, np.array(curve))

    def load(self, net: Model | None, raw: bool = False, stats_only: bool = False) -> None:
        """Read the lists; unless `stats_only`, the weights; and unless `raw`, give `net` those."""
        curves = _read_curves(self.root)
        if not stats_only:
            state = _read_weights(f"{self.root}weights")
            if not raw:
                _apply(state, net)
            self.state_dict = state
        self.tl, self.ta, self.vl, self.va = curves
        self._owns_files = True

    def refresh(self, net: Model, opt: Optimizer | None = None) -> None:
        """Unlock, go back to the best state, and clear the history of `opt`.

        `opt` is by default the one with which `run_data` last trained `net`.
        """
        updater = records_of(net).updater if opt is None else updater_of(opt)
        if self.state_dict is None:
            message = "no state has been kept, so the weights stay as they are; see init_weights"
            caution(message)
        else:
            _apply(self.state_dict, net)
        if updater is not None:
            updater.reset()
        self.lock = False


def _figure(value: Any, name: str) -> float:
    """An epoch's loss or accuracy as a float. An accuracy of None, for no accuracy, is NaN."""
    try:
        return (
            math.nan if value is None and name in ("ta", "va") else float(np.asarray(value).item())
        )
    except (TypeError, ValueError):
        raise DTypeError(f"{name} must be one number, not {value!r}") from None


def _set_aside(root: str, loss: float) -> None:
    """Keep an earlier run's files from a new run that starts with a worse `loss`.

    Of the runs that have been set aside under one root, the best stays.
    """
    aside = root + _PREVIOUS
    if not os.path.isfile(f"{root}weights") or (earlier := _best_loss(root)) >= loss:
        return
    if not os.path.isfile(f"{aside}weights") or earlier <= _best_loss(aside):
        for name in (name for name in _FILES if os.path.exists(root + name)):
            try:
                os.replace(root + name, aside + name)
            except OSError as error:
                raise write_failure(aside + name, error) from None
    warn(
        f"{root}weights was an earlier run's; the best of the earlier runs is now {aside}weights",
        "to go on with a run, call load before the first update; for a new one, use another root",
    )


def _best_loss(root: str) -> float:
    """The lowest validation loss saved under `root`; -inf if unreadable, so the files are kept."""
    try:
        return min(_read_curves(root)[2], default=-math.inf)
    except Error:
        return -math.inf


def _apply(state: Mapping[str, Array], net: Any) -> None:
    """Give `net` the saved `state`. If any path or shape differs, it raises and changes nothing."""
    require_model(net)
    variables = paths_of(net)
    saved = {path: value.shape for path, value in state.items()}
    # A weight that no operator has sized yet takes the saved shape.
    wanted = {
        path: x.storage.shape if x.storage else saved.get(path, "unsized")
        for path, x in variables.items()
    }
    for path in wanted | saved:
        if saved.get(path) != wanted.get(path):
            raise ShapeError(
                f"{path} is {wanted.get(path, 'absent')} in the model, "
                f"but {saved.get(path, 'absent')} in the saved state",
                fix="build the model as it was when it was saved",
            )
    for path, x in variables.items():
        if x.storage:
            x.set_value(state[path])
        else:
            load_variable(x, state[path])


def _write_weights(path: str, state: Mapping[str, Array], curves: Sequence[list[float]]) -> None:
    """Write the weights with the curves so far, so that one rename commits both together."""
    named: dict[str, Any] = dict(zip(_CURVES, curves, strict=True))
    with atomic_write(path) as file:
        np.savez(file, *state.values(), version=_VERSION, paths=np.array(list(state), str), **named)


@contextlib.contextmanager
def _loaded(path: str, kind: str) -> Iterator[Any]:
    try:
        with open(path, "rb") as file:
            yield np.load(file, allow_pickle=False)
    except Error:
        raise
    except (FileNotFoundError, NotADirectoryError):
        raise missing_file(path, kind) from None
    except OSError as error:
        message = f"cannot read the {kind} {path!r}: {error.strerror}"
        raise FileError(message, fix="check the path and its permissions") from None
    except _DAMAGE:
        raise FormatError(
            f"{path!r} is not a SaveManager's {kind}, or is damaged",
            fix="give the root of files that SaveManager.update wrote",
        ) from None


def _read_curves(root: str) -> list[list[float]]:
    """The four curves saved under `root`.

    A run can be killed between any two of its files. The copies in the weights file then take their
    place.
    """
    own: list[list[float]] = []
    with contextlib.suppress(Error), _loaded(f"{root}weights", "weights file") as archive:
        own = [_floats(archive[name]) for name in _CURVES]
    paths = [f"{root}{name}.npy" for name in _CURVES]
    if own and not all(map(os.path.exists, paths)):
        return own
    curves = list(map(_read_curve, paths))
    curves = [curve[: min(map(len, curves))] for curve in curves]
    return own if own and curves[2][: len(own[2])] != own[2] else curves


def _floats(values: Array) -> list[float]:
    return [float(value) for value in np.asarray(values, float).tolist()]


def _read_curve(path: str) -> list[float]:
    with _loaded(path, "curve") as values:
        return _floats(values)


def _read_weights(path: str) -> dict[str, Array]:
    with _loaded(path, "weights file") as archive:
        if (version := int(archive["version"])) != _VERSION:
            message = f"{path!r} has format version {version}, and this release reads {_VERSION}"
            raise FormatError(message, fix="upgrade DragonLite")
        return {str(name): archive[f"arr_{i}"] for i, name in enumerate(archive["paths"])}
