"""The folder for installed packages and compiled code, shared by concurrent processes."""

import fcntl
import hashlib
import os
import shutil
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path


def root() -> Path:
    if chosen := os.environ.get("CUDA_ON_HOST_CACHE"):
        return Path(chosen).absolute()
    base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return base.absolute() / "dragonlite" / "cuda-on-host"


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]


def folder(name: str, fill: Callable[[Path], None], notice: str = "") -> Path:
    """The cached folder `name`, filled by one process while any others wait.

    It is filled in place, because a virtual environment cannot be moved. A marker written last
    tells a finished folder from an interrupted one.
    """
    path = root() / name
    marker = path / ".complete"
    if marker.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path.with_name(f"{path.name}.lock"), "w") as lock:
        # An installer that outlives a killed parent must keep others out until it ends.
        os.set_inheritable(lock.fileno(), True)
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not marker.exists():
            if notice:
                print(f"cuda_on_host: {notice} in {path}", file=sys.stderr, flush=True)
            shutil.rmtree(path, ignore_errors=True)
            path.mkdir()
            fill(path)
            marker.touch()
    return path


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """Yields a scratch path that becomes `path` in one step, unless the block raises."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f"{path.name}.{uuid.uuid4().hex}.partial")
    try:
        yield scratch
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)
