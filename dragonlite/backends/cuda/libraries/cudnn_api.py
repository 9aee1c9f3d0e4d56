"""cuDNN's graph API through ctypes: its constants, and descriptors as Python objects."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Sequence
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_void_p
from typing import Any

from dragonlite.backends.cuda.libraries.loading import LibraryError, Prototypes, load

PROTOTYPES: Prototypes = {
    "cudnnGetVersion": (c_size_t, []),
    "cudnnGetErrorString": (c_char_p, [c_int]),
    "cudnnGetLastErrorString": (None, [c_void_p, c_size_t]),
    "cudnnCreate": (c_int, [c_void_p]),
    "cudnnSetStream": (c_int, [c_void_p, c_void_p]),
    "cudnnBackendCreateDescriptor": (c_int, [c_int, c_void_p]),
    "cudnnBackendDestroyDescriptor": (c_int, [c_void_p]),
    "cudnnBackendFinalize": (c_int, [c_void_p]),
    "cudnnBackendSetAttribute": (c_int, [c_void_p, c_int, c_int, c_int64, c_void_p]),
    "cudnnBackendGetAttribute": (c_int, [c_void_p, c_int, c_int, c_int64, c_void_p, c_void_p]),
    "cudnnBackendExecute": (c_int, [c_void_p, c_void_p, c_void_p]),
}

#: For each type of attribute: its number, and the C type of one element.
TYPES: dict[str, tuple[int, Any]] = {
    "HANDLE": (0, c_void_p),
    "DATA_TYPE": (1, c_int),
    "BOOLEAN": (2, ctypes.c_bool),
    "INT64": (3, c_int64),
    "FLOAT": (4, ctypes.c_float),
    "VOID_PTR": (6, c_void_p),
    "CONVOLUTION_MODE": (7, c_int),
    "HEUR_MODE": (8, c_int),
    "KNOB_TYPE": (9, c_int),
    "NAN_PROPOGATION": (10, c_int),  # as NVIDIA spells it
    "NUMERICAL_NOTE": (11, c_int),
    "POINTWISE_MODE": (14, c_int),
    "BACKEND_DESCRIPTOR": (15, c_void_p),
    "BEHAVIOR_NOTE": (19, c_int),
}
VALUES = {
    "DATA_FLOAT": 0,
    "DATA_HALF": 2,
    "DATA_BFLOAT16": 9,
    "CROSS_CORRELATION": 1,
    "PROPAGATE_NAN": 1,
    "POINTWISE_ADD": 0,
    "POINTWISE_RELU_FWD": 100,
    "HEUR_MODE_FALLBACK": 2,
    "HEUR_MODE_A": 3,
    "NUMERICAL_NOTE_TENSOR_CORE": 0,
    "NUMERICAL_NOTE_DOWN_CONVERT_INPUTS": 1,
    "NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION": 2,
    "NUMERICAL_NOTE_FFT": 3,
    "NUMERICAL_NOTE_NONDETERMINISTIC": 4,
    "NUMERICAL_NOTE_WINOGRAD": 5,
    "NUMERICAL_NOTE_WINOGRAD_TILE_4x4": 6,
    "NUMERICAL_NOTE_WINOGRAD_TILE_6x6": 7,
    "NUMERICAL_NOTE_WINOGRAD_TILE_13x13": 8,
    "BEHAVIOR_NOTE_RUNTIME_COMPILATION": 0,
}

_D = "BACKEND_DESCRIPTOR"
#: For each kind of descriptor: its number, and the number and type of each attribute.
DESCRIPTORS: dict[str, tuple[int, dict[str, tuple[int, str]]]] = {
    "POINTWISE": (0, {
        "MODE": (0, "POINTWISE_MODE"), "MATH_PREC": (1, "DATA_TYPE"),
        "NAN_PROPAGATION": (2, "NAN_PROPOGATION"),
    }),
    "CONVOLUTION": (1, {
        "COMP_TYPE": (100, "DATA_TYPE"), "CONV_MODE": (101, "CONVOLUTION_MODE"),
        "DILATIONS": (102, "INT64"), "FILTER_STRIDES": (103, "INT64"),
        "POST_PADDINGS": (104, "INT64"), "PRE_PADDINGS": (105, "INT64"),
        "SPATIAL_DIMS": (106, "INT64"),
    }),
    "ENGINE": (2, {
        "OPERATION_GRAPH": (1300, _D), "GLOBAL_INDEX": (1301, "INT64"),
        "NUMERICAL_NOTE": (1303, "NUMERICAL_NOTE"), "BEHAVIOR_NOTE": (1305, "BEHAVIOR_NOTE"),
    }),
    "ENGINECFG": (3, {"ENGINE": (300, _D), "KNOB_CHOICES": (302, _D)}),
    "ENGINEHEUR": (4, {
        "MODE": (200, "HEUR_MODE"), "OPERATION_GRAPH": (201, _D), "RESULTS": (202, _D),
    }),
    "EXECUTION_PLAN": (5, {
        "HANDLE": (400, "HANDLE"), "ENGINE_CONFIG": (401, _D), "WORKSPACE_SIZE": (402, "INT64"),
    }),
    "KNOB_CHOICE": (7, {"KNOB_TYPE": (600, "KNOB_TYPE"), "KNOB_VALUE": (601, "INT64")}),
    "OPERATION_CONVOLUTION_FORWARD": (10, {
        "ALPHA": (700, "FLOAT"), "BETA": (701, "FLOAT"), "CONV_DESC": (702, _D),
        "W": (703, _D), "X": (704, _D), "Y": (705, _D),
    }),
    "OPERATION_CONVOLUTION_BACKWARD_FILTER": (11, {
        "ALPHA": (712, "FLOAT"), "BETA": (713, "FLOAT"), "CONV_DESC": (714, _D),
        "DW": (715, _D), "X": (716, _D), "DY": (717, _D),
    }),
    "OPERATION_CONVOLUTION_BACKWARD_DATA": (12, {
        "ALPHA": (706, "FLOAT"), "BETA": (707, "FLOAT"), "CONV_DESC": (708, _D),
        "W": (709, _D), "DX": (710, _D), "DY": (711, _D),
    }),
    "OPERATION_POINTWISE": (13, {
        "PW_DESCRIPTOR": (750, _D), "XDESC": (751, _D), "BDESC": (752, _D), "YDESC": (753, _D),
    }),
    "OPERATIONGRAPH": (15, {"HANDLE": (800, "HANDLE"), "OPS": (801, _D)}),
    "VARIANT_PACK": (16, {
        "UNIQUE_IDS": (1000, "INT64"), "DATA_POINTERS": (1001, "VOID_PTR"),
        "WORKSPACE": (1003, "VOID_PTR"),
    }),
    "TENSOR": (17, {
        "BYTE_ALIGNMENT": (900, "INT64"), "DATA_TYPE": (901, "DATA_TYPE"),
        "DIMENSIONS": (902, "INT64"), "STRIDES": (903, "INT64"), "UNIQUE_ID": (906, "INT64"),
        "IS_VIRTUAL": (907, "BOOLEAN"), "IS_BY_VALUE": (908, "BOOLEAN"),
    }),
    "OPERATION_SDPA_FWD": (41, {
        "QDESC": (2800, _D), "KDESC": (2801, _D), "VDESC": (2802, _D), "ODESC": (2803, _D),
        "SCALEDESC": (2805, _D),
    }),
}  # fmt: skip

_MESSAGE_BYTES = 512


class Api:
    def __init__(self) -> None:
        self.library = load("cudnn", PROTOTYPES)
        self.version: int = self.library.cudnnGetVersion()

    def call(self, function: str, *arguments: object) -> None:
        if status := getattr(self.library, function)(*arguments):
            detail = ctypes.create_string_buffer(_MESSAGE_BYTES)
            self.library.cudnnGetLastErrorString(detail, _MESSAGE_BYTES)
            reason = self.library.cudnnGetErrorString(status) + b" " + detail.value
            raise LibraryError(f"{function} failed: {reason.decode(errors='replace').strip()}")


class Descriptor:
    """One of cuDNN's descriptors: finalised if it is given attributes, else for cuDNN to fill."""

    def __init__(self, api: Api, kind: str, **attributes: Any):
        self._api, self.pointer = api, c_void_p()
        number, self._attributes = DESCRIPTORS[kind]
        api.call("cudnnBackendCreateDescriptor", number, ctypes.byref(self.pointer))
        destroy = weakref.finalize(self, api.library.cudnnBackendDestroyDescriptor, self.pointer)
        destroy.atexit = False  # the driver may be gone by then
        #: The descriptors that cuDNN may still point to.
        self.kept: list[object] = [attributes]
        for name, value in attributes.items():
            values = value if isinstance(value, list | tuple) else [value]
            attribute, kind_number, array = self._array(name, len(values), values)
            api.call(
                "cudnnBackendSetAttribute", self.pointer, attribute, kind_number, len(array), array
            )
        if attributes:
            api.call("cudnnBackendFinalize", self.pointer)

    def _array(self, name: str, count: int, values: Sequence[Any]) -> tuple[int, int, Any]:
        attribute, kind = self._attributes[name]
        number, element = TYPES[kind]
        items = (
            x.pointer if isinstance(x, Descriptor) else VALUES[x] if isinstance(x, str) else x
            for x in values
        )
        return attribute, number, (element * count)(*items)

    def _get(self, name: str, most: int, into: Sequence[Descriptor]) -> list[Any]:
        (attribute, kind, array), found = self._array(name, most, into), c_int64()
        arguments = self.pointer, attribute, kind, most, ctypes.byref(found), array
        self._api.call("cudnnBackendGetAttribute", *arguments)
        return list((into or array)[: min(found.value, most)])

    def numbers(self, name: str, most: int) -> list[int]:
        return self._get(name, most, ())

    def descriptors(self, name: str, kind: str, most: int) -> list[Descriptor]:
        found = self._get(name, most, [Descriptor(self._api, kind) for _ in range(most)])
        for descriptor in found:
            descriptor.kept.append(self)
        return found
