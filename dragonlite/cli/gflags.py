"""Command lines as Caffe's gflags library takes them, rewritten for Typer."""

from __future__ import annotations

import re
import warnings
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from dragonlite.base.files import read_lines
from dragonlite.caffe.compat import glog
from dragonlite.errors import ArgumentError

_FLAG = re.compile(r"--?([a-z][a-z_-]+|v)(?:=(.*))?", re.DOTALL)
_TRUE, _FALSE = ("1", "t", "true", "y", "yes"), ("0", "f", "false", "n", "no")

# Caffe's four commands are one program, so each takes the flags of all. These are the ones it uses.
_STATE = ("gpu", "weights", "level", "stage")
_USED = {
    "train": (*_STATE, "solver", "snapshot", "sigint_effect", "sighup_effect"),
    "test": (*_STATE, "model", "iterations"),
    "time": (*_STATE, "model", "iterations", "phase"),
    "device_query": ("gpu",),
}
_CAFFES = {name for names in _USED.values() for name in names}
_CONVERTING = ("backend", "resize_height", "resize_width", "encode_type")
_SWITCHES = ("gray", "shuffle", "check_size", "encoded")

# glog's flags, which every one of Caffe's tools takes. The log always goes to standard error here.
_LOG_SWITCHES = (
    "logtostderr",
    "alsologtostderr",
    "colorlogtostderr",
    "log_prefix",
    "drop_log_memory",
    "stop_logging_if_full_disk",
    "symbolize_stacktrace",
)
_LOG_SETTINGS = (
    "v",
    "vmodule",
    "stderrthreshold",
    "logbuflevel",
    "logbufsecs",
    "max_log_size",
    "logfile_mode",
    "log_backtrace_at",
    "logemaillevel",
    "logmailer",
    "minloglevel",
)
_LOG_COPIES = ("log_dir", "log_link", "alsologtoemail")

_VALUED = {*_CAFFES, *_CONVERTING, *_LOG_SETTINGS, *_LOG_COPIES, "flagfile"}


class _Flag(NamedTuple):
    name: str
    #: For a switch, the prefix of its name in Typer: "" if it is on, and "no" if it is off.
    value: str


def for_typer(arguments: Sequence[str]) -> list[str]:
    """`arguments` with the command first, and each flag in Typer's spelling.

    The flags of glog, Caffe's logging library, are applied here and left out.
    """
    parts = list(_parts(arguments))
    command = next((x for x in parts if isinstance(x, str)), "")
    if command.startswith("-"):  # such as --version
        return [x for x in parts if isinstance(x, str)]
    words = [command] if command else []
    if command:
        parts.remove(command)
    unused = _CAFFES.difference(_USED.get(command, _CAFFES))
    for part in parts:
        words += [part] if isinstance(part, str) else _flag(part, command, unused)
    return words


def _parts(arguments: Sequence[str], in_file: bool = False) -> Iterator[_Flag | str]:
    """Caffe's flags with their values, and the other words as Typer is to get them."""
    words = iter(arguments)
    for word in words:
        if word == "--":
            yield from (word, *words)
        elif not (match := _FLAG.fullmatch(word)):
            yield word
        elif (name := match[1].replace("-", "_")) not in _VALUED:
            switches: Sequence[_Flag | str] = _switch(name, match[2])
            yield from switches or ["--" + word.lstrip("-")]
        elif (value := next(words, None) if match[2] is None else match[2]) is None:
            yield f"--{name}"  # Typer says that it lacks its value
        elif name == "flagfile" and not in_file:
            lines = filter(None, map(str.strip, read_lines(value, "flag file")))
            yield from _parts([line for line in lines if not line.startswith("#")], in_file=True)
        else:
            yield _Flag(name, value)


def _switch(name: str, value: str | None) -> list[_Flag]:
    """The switch that `gray`, `nogray` or `gray=false` gives, or [] if `name` is no switch."""
    known = (*_SWITCHES, *_LOG_SWITCHES)
    if value is None and name.removeprefix("no") in known:
        return [_Flag(name.removeprefix("no"), "no" if name.startswith("no") else "")]
    if value is not None and name in known and value.lower() in (*_TRUE, *_FALSE):
        return [_Flag(name, "" if value.lower() in _TRUE else "no")]
    return []


def _flag(flag: _Flag, command: str, unused: Collection[str]) -> list[str]:
    """The words for one flag, if Typer is to see it."""
    name, value = flag
    if name in _SWITCHES:
        return [f"--{value}{name}"]
    if name == "minloglevel":
        if not value.isdecimal():
            raise ArgumentError(f"--minloglevel is {value!r}", fix="give 0, 1 or 2")
        glog.init_log(int(value))
    elif name in _LOG_COPIES and value:
        warnings.warn(
            f"--{name} is ignored; keep the log with `2>&1 | tee train.log`", stacklevel=1
        )
    elif name in unused and value:
        warnings.warn(f"{command} ignores --{name}, as in Caffe", stacklevel=1)
    ignored = name in (*unused, *_LOG_SWITCHES, *_LOG_SETTINGS, *_LOG_COPIES)
    return [] if ignored or flag == ("phase", "") else [f"--{name}={value}"]
