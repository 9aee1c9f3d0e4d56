"""Training on several ranks: starting them, and ending them all when one fails."""

from __future__ import annotations

import importlib.util
import os
import shutil
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from dragonlite.caffe.compat import glog
from dragonlite.cli import messages
from dragonlite.errors import DeviceError, Error
from dragonlite.runtime import mpi

# A bad prototxt fails on every rank. The others give rank 0 this long to be the one that says so.
_SECONDS_FOR_RANK_0 = 2.0


def start_ranks(count: int) -> NoReturn:
    """Replace this process by mpiexec, running the same command `count` times."""
    beside = os.path.dirname(sys.executable)  # where pip puts the one that suits mpi4py
    mpiexec = shutil.which("mpiexec", path=beside) or shutil.which("mpiexec")
    if mpiexec is None or importlib.util.find_spec("mpi4py") is None:
        missing = "mpi4py" if mpiexec else "mpiexec"
        raise DeviceError(f"training on {count} GPUs needs {missing}", fix=mpi.INSTALL)
    command = [sys.executable, "-m", "dragonlite", *sys.argv[1:]]
    os.execv(mpiexec, [mpiexec, "-n", str(count), *command])


@contextmanager
def as_one_job() -> Iterator[None]:
    """Under mpiexec, only rank 0 logs, and an error on any rank is shown and ends them all."""
    ranks = mpi.world()
    if not isinstance(ranks, mpi.MpiRanks):
        yield
        return
    if ranks.rank:
        glog.init_log(glog.ERROR)
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        try:
            time.sleep(_SECONDS_FOR_RANK_0 if ranks.rank else 0)
            if isinstance(error, Error | KeyboardInterrupt):
                text = f"{type(error).__name__}: {error}"
            else:
                text = traceback.format_exc().rstrip()
            messages.show(f"Rank {ranks.rank} of {ranks.size} failed. {text}")
        finally:
            ranks.abort()
        raise
