"""Points CuPy at the simulated GPU.

CuPy's compiled modules reach CUDA through two Cython modules, `runtime` and `driver`, which publish
their C functions in `__pyx_capi__`. Entries replaced there before the rest of CuPy is imported are
the ones it binds to.
"""

import atexit
import ctypes
import functools
import itertools
import os
import re
import sys

from . import host_compiler, install

FORMATS = {"int": "i", "unsigned int": "I", "size_t": "k", "intptr_t": "l", "PyObject *": "O"}

# The entries are C functions, not ctypes callbacks, because those cannot pass exceptions on.
ADAPTER_PRELUDE = """
#include <stddef.h>
#include <stdint.h>
struct PyObject;
extern "C" {
PyObject* PyObject_CallFunction(PyObject*, const char*, ...);
long PyLong_AsLong(PyObject*);
double PyFloat_AsDouble(PyObject*);
void Py_DecRef(PyObject*);
}
template <class T> static T number(PyObject* result, T (*convert)(PyObject*), T on_error) {
  if (!result) return on_error;
  T value = convert(result);
  Py_DecRef(result);
  return value;
}
#pragma GCC visibility push(default)
"""


@functools.cache
def use_pinned_packages() -> None:
    """Makes CuPy find the pinned NVRTC and headers, even on a machine that has others."""
    toolkit = install.toolkit()
    sys.path.insert(0, str(install.cupy()))
    os.environ["CUDA_PATH"] = os.environ["CUDA_HOME"] = str(toolkit)
    os.environ["CUPY_ACCELERATORS"] = ""
    for pattern in ("libnvrtc-builtins.so.*", "libnvrtc.so.*"):
        ctypes.CDLL(str(next(toolkit.glob(f"lib/{pattern}"))))


def replace_cuda_api() -> None:
    from cupy_backends.cuda.api import driver, runtime

    from . import cuda_api

    owners = {name: module for module in (driver, runtime) for name in module.__pyx_capi__}
    signatures = {
        name: _capsule_name(owners[name].__pyx_capi__[name]) for name in cuda_api.ENTRY_POINTS
    }
    adapters = [_adapter(name, signature.decode()) for name, signature in signatures.items()]
    library = ctypes.CDLL(str(host_compiler.support_library(ADAPTER_PRELUDE + "".join(adapters))))
    for name, handler in cuda_api.ENTRY_POINTS.items():
        _keep_forever((handler, signatures[name]))  # CuPy frees memory late in shutdown
        ctypes.py_object.in_dll(library, f"handler_{name}").value = handler
        entry = _new_capsule(library[f"adapter_{name}"], signatures[name], None)
        owners[name].__pyx_capi__[name] = entry
        setattr(owners[name], name, handler)
    atexit.register(cuda_api.finish_at_exit)


def replace_compiler() -> None:
    from cupy.cuda import compiler

    from . import libraries, modules

    libraries.replace_finder()
    compiler._compile_module_with_cache = modules.compile_module


def _adapter(name: str, signature: str) -> str:
    """C++ for a function of the given Cython signature that calls `handler_<name>`."""
    result, parameters = re.fullmatch(r"(.*?) ?\((.*)\)", signature).groups()
    # Cython's own parameters come last, so they can be left out.
    types = list(itertools.takewhile(FORMATS.__contains__, parameters.split(", ")))
    declared = ", ".join(f"{kind} a{i}" for i, kind in enumerate(types))
    formats = "".join(FORMATS[kind] for kind in types)
    passed = "".join(f", a{i}" for i in range(len(types)))
    value = f'PyObject_CallFunction(handler_{name}, "({formats})"{passed})'
    if result.endswith("*"):
        result = "PyObject*"
    elif result == "float":
        value = f"number({value}, PyFloat_AsDouble, 0.0)"
    else:
        # These are the results after which Cython looks for an exception.
        on_error = -1 if result == "int" and name != "streamGetPriority" else 0
        value = f"number({value}, PyLong_AsLong, {on_error}L)"
    return (
        f"PyObject* handler_{name};\n"
        f'extern "C" {result} adapter_{name}({declared}) {{ return {value}; }}\n'
    )


def _python_api(name: str, result: type | None, *parameters: type):
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


_keep_forever = _python_api("Py_IncRef", None, ctypes.py_object)
_capsule_name = _python_api("PyCapsule_GetName", ctypes.c_char_p, ctypes.py_object)
_new_capsule = _python_api(
    "PyCapsule_New", ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
)
