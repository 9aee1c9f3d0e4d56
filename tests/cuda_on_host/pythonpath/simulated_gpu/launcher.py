"""The `run` command: prepares the environment, runs the command and reports faults."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from . import cache, faults, host_compiler, install, project

FAULTS_SHOWN = 20


def main(command: list[str]) -> int:
    try:
        # Done now, so that none of it counts against a time limit inside the command.
        host_compiler.runtime_library()
        install.toolkit()
        install.cupy()
        if install.wants_libraries():
            install.libraries()
        python = project.python()
        environment = _environment(python)
    except install.SetupError as error:
        print(f"cuda_on_host: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT

    if re.fullmatch(r"python[\d.]*", Path(command[0]).name) and shutil.which(command[0]):
        command = [str(python), *command[1:]]  # the same interpreter, with nothing missing
    with tempfile.NamedTemporaryFile("r", prefix="cuda-on-host-faults-") as log:
        status = _run(command, environment | {faults.LOG_VARIABLE: log.name})
        found = log.read().splitlines()
    if found:
        _print_faults(found)
    return status or int(bool(found))


def _environment(python: Path) -> dict[str, str]:
    hook_folder = Path(__file__).resolve().parent.parent
    environment = os.environ | {
        "PATH": _prepend("PATH", project.commands(python)),
        "PYTHONPATH": _prepend("PYTHONPATH", hook_folder, project.ROOT),
        "DRAGONLITE_STRICT": "1",
        "CUDA_ON_HOST": "1",
        # Children that change HOME or XDG_CACHE_HOME must not install everything again.
        "CUDA_ON_HOST_CACHE": str(cache.root()),
    }
    environment.setdefault("DRAGONLITE_GPU_CUDNN", str(int(install.wants_libraries())))
    environment.pop("CUDA_VISIBLE_DEVICES", None)
    return environment


def _prepend(variable: str, *folders: Path) -> str:
    return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(variable)]))


def _run(command: list[str], environment: dict[str, str]) -> int:
    """The command's exit status, as a shell would give it."""
    try:
        child = subprocess.Popen(command, env=environment, close_fds=False)
    except OSError as error:
        print(f"cuda_on_host: cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return 127
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal sends it to the child as well
    signal.signal(signal.SIGTERM, lambda number, frame: child.send_signal(number))
    status = child.wait()
    return 128 - status if status < 0 else status


def _print_faults(found: list[str]) -> None:
    distinct = list(dict.fromkeys(found))
    lines = [f"cuda_on_host: {len(found)} fault(s)", *distinct[:FAULTS_SHOWN]]
    if len(distinct) > FAULTS_SHOWN:
        lines.append(f"and {len(distinct) - FAULTS_SHOWN} more")
    print("\n  ".join(lines), file=sys.stderr)
