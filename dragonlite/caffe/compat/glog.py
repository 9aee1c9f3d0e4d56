"""Log lines in the form that Caffe's tools parse."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from datetime import datetime

INFO, WARNING, ERROR = range(3)


class _Settings:
    least_severity: int | None = None


_settings = _Settings()


def init_log(level: int | None = None, stderr: bool = True) -> None:
    """Choose what is logged: `level` replaces GLOG_minloglevel; without `stderr`, only errors."""
    if not stderr:
        _settings.least_severity = max(level or INFO, ERROR)
    elif level is not None:
        _settings.least_severity = level


def _least_severity() -> int:
    if _settings.least_severity is not None:
        return _settings.least_severity
    level = os.environ.get("GLOG_minloglevel", "0")  # noqa: SIM112
    return int(level) if level.isdecimal() else INFO


def log(message: str, source: str = "caffe.cpp", severity: int = INFO) -> None:
    """Write to stderr, unless `init_log` or GLOG_minloglevel asks for more than `severity`."""
    if severity >= _least_severity():
        write(message, source, severity)


def write(message: str, source: str = "caffe.cpp", severity: int = INFO) -> None:
    """Write a line in glog's form to stderr, whatever the logging level."""
    if sys.stderr is None:
        return
    # Parsers count these four fields, and some look for the name of Caffe's source file.
    prefix = f"{'IWE'[severity]}{datetime.now():%m%d %H:%M:%S.%f} {os.getpid():5} {source}:0]"
    with suppress(OSError):  # a full disk under the log must not end the run
        print(prefix, message, file=sys.stderr, flush=True)
