"""Provides a Python that has the project's dependencies, and commands that use it."""

import importlib.metadata
import re
import shlex
import site
import sys
import tomllib
from pathlib import Path

from . import cache, install

ROOT = Path(__file__).resolve().parents[4]


def python() -> Path:
    """This interpreter, or a virtual environment on top of it that adds what it lacks."""
    metadata = _metadata()
    requirements = metadata["dependencies"] + metadata["optional-dependencies"]["test"]
    missing = [requirement for requirement in requirements if not _is_met(requirement)]
    if not missing:
        return Path(sys.executable)

    def fill(venv: Path) -> None:
        install.make_venv(venv)
        # pip leaves alone what it finds through this file, such as the environment's NumPy.
        inherited = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
        inherited += site.getsitepackages()
        lines = [f"import site; site.addsitedir({path!r})\n" for path in inherited]
        next(venv.glob("lib/*/site-packages")).joinpath("inherited.pth").write_text("".join(lines))
        install.pip_install(venv / "bin" / "python", *missing)

    name = f"venv-{cache.digest(sys.prefix, sys.version, missing)}"
    return cache.folder(name, fill, f"installing {', '.join(missing)}") / "bin" / "python"


def commands(interpreter: Path) -> Path:
    """A folder for PATH in which python, pytest and the project's scripts use `interpreter`."""
    arguments = {"python": [], "python3": [], "pytest": ["-m", "pytest"]}
    for name, entry_point in _metadata().get("scripts", {}).items():
        module, function = entry_point.split(":")
        code = f"import sys, {module}; sys.argv[0] = {name!r}; sys.exit({module}.{function}())"
        arguments[name] = ["-P", "-c", code]

    def fill(folder: Path) -> None:
        for name, extra in arguments.items():
            script = folder / name
            script.write_text(f'#!/bin/sh\nexec {shlex.join([str(interpreter), *extra])} "$@"\n')
            script.chmod(0o755)

    return cache.folder(f"commands-{cache.digest(interpreter, arguments)}", fill)


def _metadata() -> dict:
    return tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def _is_met(requirement: str) -> bool:
    """Whether the package is installed, at no less than the `>=` bound if there is one."""
    try:
        installed = importlib.metadata.version(re.match(r"[\w.-]+", requirement)[0])
    except importlib.metadata.PackageNotFoundError:
        return False
    bound = re.search(r">=\s*([\d.]+)", requirement)
    return bound is None or _numbers(installed) >= _numbers(bound[1])


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]
