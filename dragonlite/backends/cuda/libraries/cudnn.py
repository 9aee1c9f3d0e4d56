"""cuDNN's plans for a convolution, in the order that its heuristics advise."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Iterator, Sequence
from functools import partial

from dragonlite.backends.cuda.gpu import Gpu, Pointer
from dragonlite.backends.cuda.libraries.cudnn_api import VALUES, Api, Descriptor
from dragonlite.backends.cuda.libraries.loading import LibraryError
from dragonlite.backends.cuda.libraries.problems import Convolution, Ints, Routine
from dragonlite.backends.cuda.settings import Settings
from dragonlite.core.narrow import BFLOAT16

# For each pass: the operation, and what it calls x, w and y.
_OPERATIONS = {
    "forward": ("FORWARD", "X", "W", "Y"),
    "data_grad": ("BACKWARD_DATA", "DX", "W", "DY"),
    "filter_grad": ("BACKWARD_FILTER", "X", "DW", "DY"),
}
# More than any heuristic offers. In float32, most of the first ones are refused.
_MOST_CONFIGURATIONS = 128
_MOST_NOTES = 32
# The notes of engines that mix the pixels of several windows.
_TRANSFORMS = ["FFT", "WINOGRAD", "WINOGRAD_TILE_4x4", "WINOGRAD_TILE_6x6", "WINOGRAD_TILE_13x13"]
# The FFT engines ask for gigabytes, and rarely win.
_MOST_WORKSPACE_BYTES = 1 << 30


def _channels_last(shape: Ints) -> list[int]:
    pixel = [math.prod(shape[axis + 1 :]) * shape[1] for axis in range(2, len(shape))]
    return [math.prod(shape[1:]), 1, *pixel]


class Planner:
    """`device` is a handle, or a descriptor of a GPU's properties, which needs no driver."""

    def __init__(self, api: Api, device: ctypes.c_void_p | Descriptor):
        self._new = partial(Descriptor, api)
        described = isinstance(device, Descriptor)
        self._properties = {"DEVICEPROP": device} if described else {}
        self._handle = {} if described else {"HANDLE": device}

    def plans(self, problem: Convolution, settings: Settings) -> Iterator[tuple[Descriptor, int]]:
        """Each plan that the settings allow, and the bytes of workspace that it needs."""
        graph = self._new("OPERATIONGRAPH", OPS=self._operations(problem), **self._handle)
        for mode in ("HEUR_MODE_A", "HEUR_MODE_FALLBACK"):
            try:
                advice = self._new(
                    "ENGINEHEUR", OPERATION_GRAPH=graph, MODE=mode, **self._properties
                )
                configurations = advice.descriptors("RESULTS", "ENGINECFG", _MOST_CONFIGURATIONS)
            except LibraryError:
                continue
            for configuration in configurations:
                try:
                    if not _is_allowed(configuration, settings):
                        continue
                    device = self._handle | self._properties
                    plan = self._new("EXECUTION_PLAN", **device, ENGINE_CONFIG=configuration)
                except LibraryError:  # heuristics also name engines that cannot do the job
                    continue
                (workspace,) = plan.numbers("WORKSPACE_SIZE", 1)
                if workspace <= _MOST_WORKSPACE_BYTES:
                    yield plan, workspace

    def _operations(self, problem: Convolution) -> list[Descriptor]:
        def tensor(role: str, name: str | None = None) -> Descriptor:
            """One with a `name` of its own is only passed from one operation to the next."""
            return self._new(
                "TENSOR",
                UNIQUE_ID=ord(name or role),
                DATA_TYPE="DATA_BFLOAT16" if problem.dtype == BFLOAT16 else "DATA_FLOAT",
                DIMENSIONS=problem.shape(role),
                STRIDES=_channels_last(problem.shape(role)),
                BYTE_ALIGNMENT=problem.alignment,
                IS_VIRTUAL=name is not None,
            )

        def pointwise(mode: str, **tensors: Descriptor) -> Descriptor:
            rule = self._new(
                "POINTWISE", MODE=mode, MATH_PREC="DATA_FLOAT", NAN_PROPAGATION="PROPAGATE_NAN"
            )
            return self._new("OPERATION_POINTWISE", PW_DESCRIPTOR=rule, **tensors)

        window = self._new(
            "CONVOLUTION",
            COMP_TYPE="DATA_FLOAT",
            CONV_MODE="CROSS_CORRELATION",
            SPATIAL_DIMS=len(problem.stride),
            DILATIONS=problem.dilation,
            FILTER_STRIDES=problem.stride,
            PRE_PADDINGS=problem.pad,
            POST_PADDINGS=problem.pad,
        )
        kind, *names = _OPERATIONS[problem.kind]
        y = tensor("y", "c" if problem.bias_relu else None)
        tensors = dict(zip(names, (tensor("x"), tensor("w"), y), strict=True))
        convolution = self._new(
            f"OPERATION_CONVOLUTION_{kind}", CONV_DESC=window, ALPHA=1.0, BETA=0.0, **tensors
        )
        if not problem.bias_relu:
            return [convolution]
        shifted = tensor("y", "s")
        return [
            convolution,
            pointwise("POINTWISE_ADD", XDESC=y, BDESC=tensor("b"), YDESC=shifted),
            pointwise("POINTWISE_RELU_FWD", XDESC=shifted, YDESC=tensor("y")),
        ]


def _is_allowed(configuration: Descriptor, settings: Settings) -> bool:
    (engine,) = configuration.descriptors("ENGINE", "ENGINE", 1)
    refused = ["DOWN_CONVERT_INPUTS", "REDUCED_PRECISION_REDUCTION"]
    refused += ["TENSOR_CORE"] * (settings.precision != "tf32")
    refused += _TRANSFORMS * (settings.precision == "exact")
    refused += ["NONDETERMINISTIC"] * settings.deterministic
    notes = engine.numbers("NUMERICAL_NOTE", _MOST_NOTES)
    # An engine that is compiled at run time would make each new image size take seconds.
    compiles = VALUES["BEHAVIOR_NOTE_RUNTIME_COMPILATION"]
    return compiles not in engine.numbers("BEHAVIOR_NOTE", _MOST_NOTES) and not any(
        VALUES[f"NUMERICAL_NOTE_{name}"] in notes for name in refused
    )


class Cudnn:
    def __init__(self, gpu: Gpu):
        self._api, self._handle = Api(), ctypes.c_void_p()
        self.version = self._api.version
        self._api.call("cudnnCreate", ctypes.byref(self._handle))
        self._api.call("cudnnSetStream", self._handle, gpu.stream.ptr)
        self._planner = Planner(self._api, self._handle)

    def routines(self, problem: Convolution, settings: Settings) -> Iterator[Routine]:
        for plan, workspace_bytes in self._planner.plans(problem, settings):
            yield Routine("cuDNN", partial(self._run, plan, problem.roles), workspace_bytes)

    def _run(
        self, plan: Descriptor, roles: str, pointers: Sequence[Pointer], workspace: Pointer
    ) -> None:
        pack = Descriptor(
            self._api,
            "VARIANT_PACK",
            UNIQUE_IDS=[ord(role) for role in roles],
            DATA_POINTERS=[pointer.ptr for pointer in pointers],
            WORKSPACE=workspace.ptr,
        )
        self._api.call("cudnnBackendExecute", self._handle, plan.pointer, pack.pointer)
