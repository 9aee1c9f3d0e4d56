"""`dragonlite run`."""

from __future__ import annotations

import builtins
import importlib.util
import os
import pkgutil
import sys
import traceback
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType, ModuleType
from typing import Annotated, Any, NoReturn

import typer

from dragonlite.base.files import missing_file
from dragonlite.caffe.compat.alias import install
from dragonlite.caffe.compat.python2 import note_python2
from dragonlite.cli.messages import reporting_problems
from dragonlite.dnn.patch import restore_importer
from dragonlite.errors import ArgumentError, Error, FileError

_USAGE = "write `dragonlite run SCRIPT ARGS` or `dragonlite run -m MODULE ARGS`"


def starts_a_script(words: list[str]) -> bool:
    """Whether the command line is for `run`, and so must reach it as it was typed."""
    return words[:1] == ["run"] and words[1:2] not in ([], ["-h"], ["--help"])


def run(
    words: Annotated[
        list[str], typer.Argument(metavar="SCRIPT|-m MODULE [ARGS]...", help="As for python.")
    ],
) -> None:
    """Run a Python script or module unchanged, with `import caffe` giving DragonLite's."""
    install()
    restore_importer()
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    try:
        exec(_load(words, main), vars(main))
    except _CannotStartError as refusal:
        with reporting_problems():
            raise refusal.reason from None
    except Exception as error:
        _fail(error)


class _CannotStartError(Exception):
    """Sets a mistake in the command apart from the script's own errors, which keep a traceback."""

    def __init__(self, reason: Error):
        self.reason = reason


def _load(words: list[str], main: ModuleType) -> CodeType:
    """Set `sys.argv`, `sys.path` and the attributes of `main` as Python does."""
    first, *rest = words
    if first.startswith("-m") and (first[2:] or rest):
        name = first[2:] or rest.pop(0)
        sys.argv[:] = ["-m", *rest]
        _search_first(os.getcwd())
        code = _load_module(_find_module(name), name, main)
        sys.argv[0] = vars(main)["__file__"]
        return code
    if first.startswith("-"):
        raise _CannotStartError(ArgumentError(f"{first!r} names no script or module", fix=_USAGE))
    if first.endswith(".sh"):
        fix = "link build/tools/caffe to this command, and run the script with sh"
        raise _CannotStartError(ArgumentError(f"{first!r} is a shell script, not Python", fix=fix))

    sys.argv[:] = words
    path = os.path.join(os.getcwd(), first)
    if finder := pkgutil.get_importer(path):  # a folder or a zip archive
        _search_first(path, always=True)
        return _load_module(finder.find_spec("__main__"), os.path.join(first, "__main__"), main)
    _search_first(os.path.dirname(os.path.realpath(path)))
    vars(main).update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
    return compile(_read(first), path, "exec", dont_inherit=True)


def _search_first(folder: str, always: bool = False) -> None:
    """Put `folder` first on `sys.path`, in place of this command's own folder.

    Under PYTHONSAFEPATH there is no such folder, and `folder` is added only if `always`.
    """
    if not sys.flags.safe_path:
        sys.path[0] = folder
    elif always:
        sys.path.insert(0, folder)


def _read(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except (FileNotFoundError, NotADirectoryError):
        raise _CannotStartError(missing_file(path, "script")) from None
    except OSError as error:
        reason = FileError(f"cannot read {path!r}: {error.strerror}", fix="check its permissions")
        raise _CannotStartError(reason) from None


def _find_module(name: str) -> ModuleSpec | None:
    if not all(name.split(".")):
        return None
    try:
        spec = importlib.util.find_spec(name)
        is_package = spec and spec.submodule_search_locations is not None
        return importlib.util.find_spec(f"{name}.__main__") if is_package else spec
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            return None
        raise  # an import in the package's own code


def _load_module(spec: ModuleSpec | None, name: str, main: ModuleType) -> CodeType:
    loader: Any = spec and spec.loader
    code: CodeType | None = (
        loader.get_code(spec.name) if spec and hasattr(loader, "get_code") else None
    )
    if spec is None or code is None:
        raise _CannotStartError(
            ArgumentError(
                f"there is no module {name!r} that can be run",
                fix="name a module on the path with no .py, or a package that has a __main__.py",
            )
        )
    vars(main).update(
        __file__=spec.origin,
        __cached__=spec.cached,
        __loader__=loader,
        __package__=spec.parent,
        __spec__=spec,
    )
    return code


def _fail(error: Exception) -> NoReturn:
    """End as Python does, with a traceback that starts in the user's code."""
    frames = error.__traceback__
    while frames and (
        frames.tb_frame.f_globals is globals()
        or frames.tb_frame.f_code.co_filename.startswith("<frozen ")
    ):
        frames = frames.tb_next
    note_python2(error)
    # The built-in hook of an early Python 3.11 leaves out the notes of a SyntaxError.
    hook = traceback.print_exception if sys.excepthook is sys.__excepthook__ else sys.excepthook
    hook(type(error), error.with_traceback(frames), frames)
    sys.exit(1)
