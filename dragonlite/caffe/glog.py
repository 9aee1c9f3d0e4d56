"""Log lines in the form that Caffe's tools parse."""

from __future__ import annotations

import os
import sys
from datetime import datetime

INFO, WARNING, ERROR = range(3)


def log(message: str, source: str = "caffe.cpp", severity: int = INFO) -> None:
    """Write to stderr, unless GLOG_minloglevel is above `severity`."""
    level = os.environ.get("GLOG_minloglevel", "0")  # noqa: SIM112
    if sys.stderr is None or (level.isdecimal() and severity < int(level)):
        return
    # Parsers count these four fields, and some look for the name of Caffe's source file.
    prefix = f"{'IWE'[severity]}{datetime.now():%m%d %H:%M:%S.%f} {os.getpid():5} {source}:0]"
    print(prefix, message, file=sys.stderr, flush=True)
