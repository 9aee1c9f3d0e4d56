"""Compiled objects on disk. The cache is only ever a saving: any fault in it means recompiling."""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

_DIGEST_BYTES = hashlib.sha256().digest_size


def _path(key: str) -> Path:
    folder = os.environ.get("DRAGONLITE_CACHE_DIR")
    if not folder:
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        folder = os.path.join(home, "dragonlite")
    return Path(folder, "cpu", f"{key}.o")


def _digest(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def load(key: str) -> bytes | None:
    try:
        stored = _path(key).read_bytes()
    except OSError:
        return None
    digest, code = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    # LLVM aborts the process on a damaged object.
    return code if digest == _digest(key, code) else None


def save(key: str, code: bytes) -> None:
    path = _path(key)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(_digest(key, code) + code)
        os.replace(file.name, path)
