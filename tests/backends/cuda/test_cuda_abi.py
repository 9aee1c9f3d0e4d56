"""A C++ compiler compares the ctypes tables with the headers in NVIDIA's wheels."""

import ctypes
import os
import re
import subprocess

import pytest

from dragonlite.backends.cuda.libraries import cublas, cudnn_api

pytestmark = pytest.mark.skipif(
    not (os.environ.get("CUDA_ON_HOST") and os.environ.get("CUDA_ON_HOST_CUDNN") == "1"),
    reason="needs the headers: CUDA_ON_HOST_CUDNN=1 tests/cuda_on_host/run",
)

# A type's class is what the calling convention sees of it.
PRELUDE = """
#include <cublas_v2.h>
#include <cudnn.h>
#include <type_traits>
#include <utility>
template <class T> constexpr int kind =
    std::is_pointer_v<T> ? 100 : (std::is_floating_point_v<T> ? 200 : 0) + sizeof(T);
template <> constexpr int kind<void> = 0;
template <int... K> using Kinds = std::integer_sequence<int, K...>;
template <class R, class... A> Kinds<kind<R>, kind<A>...> kinds(R (*)(A...));
"""
#: The C type of each kind of attribute, as the manual of cudnnBackendAttributeType_t gives it.
ELEMENTS = {
    "HANDLE": "cudnnHandle_t",
    "DATA_TYPE": "cudnnDataType_t",
    "BOOLEAN": "bool",
    "INT64": "int64_t",
    "FLOAT": "float",
    "VOID_PTR": "void*",
    "CONVOLUTION_MODE": "cudnnConvolutionMode_t",
    "HEUR_MODE": "cudnnBackendHeurMode_t",
    "KNOB_TYPE": "cudnnBackendKnobType_t",
    "NAN_PROPOGATION": "cudnnNanPropagation_t",
    "NUMERICAL_NOTE": "cudnnBackendNumericalNote_t",
    "POINTWISE_MODE": "cudnnPointwiseMode_t",
    "BACKEND_DESCRIPTOR": "cudnnBackendDescriptor_t",
    "BEHAVIOR_NOTE": "cudnnBackendBehaviorNote_t",
}


def kind(ctype):
    if ctype in (ctypes.c_void_p, ctypes.c_char_p):
        return 100
    floating = ctype in (ctypes.c_float, ctypes.c_double)
    return 0 if ctype is None else 200 * floating + ctypes.sizeof(ctype)


def constants():
    found = dict(cublas.CONSTANTS)
    found |= {f"CUDNN_{name}": value for name, value in cudnn_api.VALUES.items()}
    for name, (number, element) in cudnn_api.TYPES.items():
        found |= {f"CUDNN_TYPE_{name}": number, f"kind<{ELEMENTS[name]}>": kind(element)}
    for name, (number, attributes) in cudnn_api.DESCRIPTORS.items():
        found[f"CUDNN_BACKEND_{name}_DESCRIPTOR"] = number
        prefix = name.replace("BACKWARD", "BWD")
        found |= {f"CUDNN_ATTR_{prefix}_{x}": number for x, (number, _) in attributes.items()}
    return found


def mismatches(prototypes, numbers):
    from simulated_gpu import install

    folders = [install.toolkit(), install.libraries() / "cu13", install.libraries() / "cudnn"]
    header = (folders[1] / "include/cublas_api.h").read_text()
    source = PRELUDE
    for name, (result, parameters) in prototypes.items():
        function = name
        if "Gemm" in name:  # C++ also has inline overloads, so the exported one is named by type
            declared = re.search(rf"CUBLASWINAPI\s+{name}(\(.*?\));", header, re.S)
            function = f"static_cast<cublasStatus_t (*){declared[1]}>({name})"
        listed = ", ".join(str(kind(x)) for x in (result, *parameters))
        same = f"std::is_same_v<decltype(kinds({function})), Kinds<{listed}>>"
        source += f'static_assert({same}, "{name}");\n'
    source += "".join(f'static_assert({x} == {n}, "{x}");\n' for x, n in numbers.items())
    command = ["g++", "-std=c++17", "-fsyntax-only", "-w", "-xc++", "-"]
    command += [f"-I{folder / 'include'}" for folder in folders]
    result = subprocess.run(command, input=source, capture_output=True, text=True)
    errors = re.findall(r"error: (?:static assertion failed: )?(.*)", result.stderr)
    assert bool(errors) == bool(result.returncode), result.stderr
    return errors


def test_every_prototype_and_constant_is_as_in_the_headers():
    assert mismatches({**cublas.PROTOTYPES, **cudnn_api.PROTOTYPES}, constants()) == []


def test_planted_mistakes_are_found():
    result, parameters = cublas.PROTOTYPES["cublasGemmStridedBatchedEx"]
    narrowed = [ctypes.c_int if x is ctypes.c_longlong else x for x in parameters]
    prototypes = {
        "cublasGemmStridedBatchedEx": (result, narrowed),
        "cudnnGetVersion": (ctypes.c_int, []),
        "cudnnSetStream": (ctypes.c_int, [ctypes.c_void_p]),
    }
    assert mismatches(prototypes, {"CUDA_R_64F": 2}) == [*prototypes, "CUDA_R_64F"]
