"""Telling when a script has failed because it is Python 2, as many Caffe scripts are."""

from __future__ import annotations

import re
import traceback

# A pattern for the offending line, and what Python 3 wants.
_SYNTAX = {
    r"(^|[:;])\s*print\s+[^\s(=]|(^|[:;])\s*print[\"']": "write print(...)",
    r"(^|[:;])\s*exec\s+[^\s(=]": "write exec(...)",
    r"^\s*except\s+(\(.*\)|[\w.]+)\s*,\s*\w+\s*:": "write `except Error as name:`",
    r"(^|:)\s*raise\s+[\w.]+\s*,": "write `raise Error(message)`",
    r"\blambda\s*\(|\bdef\s+\w+\s*\((.*,\s*)?\(": "unpack a tuple argument inside the function",
    r"\b\d+[lL]\b": "drop the L from the number",
    r"(?<![\w.])0[0-7]+(?![\w.])": "write an octal number as 0o755",
    r"\bur[\"']": "write r for ur",
    r"<>": "write != for <>",
    r"`.+`": "write repr(...) for backquotes",
}

_BUILTINS = {
    "StandardError": "Exception",
    "basestring": "str",
    "cmp": "(a > b) - (a < b)",
    "execfile": "exec(open(path).read())",
    "file": "open",
    "long": "int",
    "raw_input": "input",
    "reduce": "functools.reduce",
    "reload": "importlib.reload",
    "unichr": "chr",
    "unicode": "str",
    "xrange": "range",
}

_MODULES = {
    "BaseHTTPServer": "http.server",
    "ConfigParser": "configparser",
    "HTMLParser": "html.parser",
    "Queue": "queue",
    "SocketServer": "socketserver",
    "StringIO": "io",
    "Tkinter": "tkinter",
    "__builtin__": "builtins",
    "cPickle": "pickle",
    "cStringIO": "io",
    "commands": "subprocess",
    "copy_reg": "copyreg",
    "httplib": "http.client",
    "thread": "threading",
    "urllib2": "urllib.request",
    "urlparse": "urllib.parse",
}

# A pattern for the message of any other error, and what Python 3 wants.
_MESSAGES = {
    r"for >>: 'builtin_function_or_method'": "write print(..., file=...)",
    r"(?:Dict|dict|Counter)' object has no attribute 'iter(items|keys|values)'": r"use \1()",
    r"(?:Dict|dict|Counter)' object has no attribute 'has_key'": "write `key in mapping`",
    r"'o?dict_(keys|values|items)' object (?:is not subscriptable|has no attribute)": (
        r"write list(mapping.\1())"
    ),
    r"'(map|filter|zip)' object is not subscriptable": r"write list(\1(...))",
    r"object of type '(map|filter|zip)' has no len": r"write list(\1(...))",
    r"'range' object does not support item assignment": "write list(range(...))",
    r"itertools.* 'izip_longest'|'izip_longest' from 'itertools'": "use itertools.zip_longest",
    r"'itertools' has no attribute 'i(zip|map|filter)'": r"use the built-in \1",
    r"cannot import name 'i(zip|map|filter)' from 'itertools'": r"use the built-in \1",
    r"module 'urllib' has no attribute '(urlopen|urlretrieve)'": r"use urllib.request.\1",
    r"module 'sys' has no attribute 'maxint'": "use sys.maxsize",
    r"'(?:generator|\w*iterator|_csv.reader)' object has no attribute 'next'": "write next(...)",
}


def python2_remedy(error: BaseException) -> str | None:
    """What to do, if `error` is a sign of Python 2 code."""
    if not (change := _change_needed(error)):
        return None
    return (
        f"{_file_of(error)} looks like Python 2, and DragonLite needs Python 3: {change}.\n"
        "       `pip install fissix && python -m fissix -w FOLDER` converts a whole project;\n"
        "       then check each / between whole numbers, which may need to be //"
    )


def note_python2(error: BaseException) -> None:
    """Show `python2_remedy` below the error's traceback."""
    remedy = python2_remedy(error)
    if remedy and (note := f"  fix: {remedy}") not in getattr(error, "__notes__", ()):
        error.add_note(note)


def _change_needed(error: BaseException) -> str | None:
    if isinstance(error, TabError):
        return "indent with spaces only (a tab was 8 columns)"
    if isinstance(error, SyntaxError):
        line = error.text or ""
        return next((fix for sign, fix in _SYNTAX.items() if re.search(sign, line)), None)
    if isinstance(error, NameError) and error.name in _BUILTINS:
        return f"use {_BUILTINS[error.name]} for {error.name}"
    if isinstance(error, ModuleNotFoundError) and error.name in _MODULES:
        return f"import {_MODULES[error.name]} for {error.name}"
    if isinstance(error, AttributeError | ImportError | TypeError):
        for sign, fix in _MESSAGES.items():
            if match := re.search(sign, str(error)):
                return match.expand(fix)
    return None


def _file_of(error: BaseException) -> str:
    if isinstance(error, SyntaxError) and error.filename:
        return error.filename
    frames = traceback.extract_tb(error.__traceback__)
    return frames[-1].filename if frames else "this"
