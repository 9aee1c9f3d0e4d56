"""cuDNN's plans for a convolution or an attention, in the order that its heuristics advise."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from dragonlite.backends.cuda.gpu import Gpu, Pointer
from dragonlite.backends.cuda.libraries.cudnn_api import VALUES, Api, Descriptor
from dragonlite.backends.cuda.libraries.loading import LibraryError
from dragonlite.backends.cuda.libraries.problems import (
    Convolution,
    CudnnProblem,
    Engine,
    Ints,
    PlainAttention,
    Routine,
)
from dragonlite.backends.cuda.settings import Settings
from dragonlite.core.dtypes import FLOAT32
from dragonlite.core.narrow import BFLOAT16, FLOAT16
from dragonlite.core.sizes import constant_shape, row_major_strides

DATA_TYPES = {FLOAT32: "DATA_FLOAT", FLOAT16: "DATA_HALF", BFLOAT16: "DATA_BFLOAT16"}
# Attention's scale, which cuDNN reads from the host's memory, and its name in a graph.
_ONE, _SCALE = ctypes.c_float(1), "s"
# For each pass: the operation, and what it calls x, w and y.
_OPERATIONS = {
    "forward": ("FORWARD", "X", "W", "Y"),
    "data_grad": ("BACKWARD_DATA", "DX", "W", "DY"),
    "filter_grad": ("BACKWARD_FILTER", "X", "DW", "DY"),
}
# More than any heuristic offers. In float32, most of the first ones are refused.
_MOST_CONFIGURATIONS = 128
_MOST_NOTES = _MOST_KNOBS = 32
# The notes of engines that mix the pixels of several windows.
_TRANSFORMS = ["FFT", "WINOGRAD", "WINOGRAD_TILE_4x4", "WINOGRAD_TILE_6x6", "WINOGRAD_TILE_13x13"]
# The FFT engines ask for gigabytes, and rarely win.
_MOST_WORKSPACE_BYTES = 1 << 30


def _strides(shape: Ints, channels_last: bool) -> Sequence[int]:
    if not channels_last:
        return constant_shape(row_major_strides(shape))
    pixel = [math.prod(shape[axis + 1 :]) * shape[1] for axis in range(2, len(shape))]
    return [math.prod(shape[1:]), 1, *pixel]


class _Plan(NamedTuple):
    descriptor: Descriptor
    workspace_bytes: int
    engine: Engine


class Planner:
    """Describes problems to cuDNN, and asks it for plans."""

    def __init__(self, api: Api, handle: ctypes.c_void_p):
        self._new, self._handle = partial(Descriptor, api), handle

    def graph(self, problem: CudnnProblem) -> Descriptor:
        operations = (
            self._convolution(problem)
            if isinstance(problem, Convolution)
            else self._attention(problem)
        )
        return self._new("OPERATIONGRAPH", OPS=operations, HANDLE=self._handle)

    def plans(self, problem: CudnnProblem, settings: Settings) -> Iterator[_Plan]:
        """Each plan that the settings allow."""
        graph = self.graph(problem)
        for mode in ("HEUR_MODE_A", "HEUR_MODE_FALLBACK"):
            try:
                advice = self._new("ENGINEHEUR", OPERATION_GRAPH=graph, MODE=mode)
                configurations = advice.descriptors("RESULTS", "ENGINECFG", _MOST_CONFIGURATIONS)
            except LibraryError:
                continue
            for configuration in configurations:
                try:
                    (engine,) = configuration.descriptors("ENGINE", "ENGINE", 1)
                    if not _is_allowed(engine, problem, settings):
                        continue
                    plan = self._plan(configuration, _recipe(engine, configuration))
                except LibraryError:  # heuristics also name engines that cannot do the job
                    continue
                yield plan

    def plan_with(self, problem: CudnnProblem, engine: Engine) -> _Plan:
        """The plan of a known engine, with no search. It raises if the engine does not fit."""
        own = self._new("ENGINE", OPERATION_GRAPH=self.graph(problem), GLOBAL_INDEX=engine.number)
        knobs = [self._new("KNOB_CHOICE", KNOB_TYPE=k, KNOB_VALUE=x) for k, x in engine.knobs]
        choices = {"KNOB_CHOICES": knobs} if knobs else {}
        return self._plan(self._new("ENGINECFG", ENGINE=own, **choices), engine)

    def _plan(self, configuration: Descriptor, engine: Engine) -> _Plan:
        plan = self._new("EXECUTION_PLAN", HANDLE=self._handle, ENGINE_CONFIG=configuration)
        (workspace_bytes,) = plan.numbers("WORKSPACE_SIZE", 1)
        if workspace_bytes > _MOST_WORKSPACE_BYTES:
            raise LibraryError(f"the plan wants {workspace_bytes} bytes of workspace")
        return _Plan(plan, workspace_bytes, engine)

    def _tensor(self, problem: CudnnProblem, role: str, virtual: str | None = None) -> Descriptor:
        """An operand; or, with a `virtual` name, one like it that passes between operations."""
        is_image = isinstance(problem, Convolution) and problem.channels_last
        return self._new(
            "TENSOR",
            UNIQUE_ID=ord(virtual or role),
            DATA_TYPE=DATA_TYPES[problem.dtype],
            DIMENSIONS=problem.shape(role),
            STRIDES=_strides(problem.shape(role), is_image),
            BYTE_ALIGNMENT=problem.alignment,
            IS_VIRTUAL=virtual is not None,
        )

    def _attention(self, problem: PlainAttention) -> list[Descriptor]:
        scale = self._new(
            "TENSOR",
            UNIQUE_ID=ord(_SCALE),
            DATA_TYPE="DATA_FLOAT",
            DIMENSIONS=[1] * 4,
            STRIDES=[1] * 4,
            BYTE_ALIGNMENT=ctypes.alignment(_ONE),
            IS_BY_VALUE=True,
        )
        tensors = {f"{role.upper()}DESC": self._tensor(problem, role) for role in problem.roles}
        return [self._new("OPERATION_SDPA_FWD", SCALEDESC=scale, **tensors)]

    def _convolution(self, problem: Convolution) -> list[Descriptor]:
        tensor = partial(self._tensor, problem)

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


def _recipe(engine: Descriptor, configuration: Descriptor) -> Engine:
    choices = configuration.descriptors("KNOB_CHOICES", "KNOB_CHOICE", _MOST_KNOBS)
    knobs = [(x.numbers("KNOB_TYPE", 1)[0], x.numbers("KNOB_VALUE", 1)[0]) for x in choices]
    return Engine(engine.numbers("GLOBAL_INDEX", 1)[0], knobs)


def _is_allowed(engine: Descriptor, problem: CudnnProblem, settings: Settings) -> bool:
    refused = ["DOWN_CONVERT_INPUTS", "REDUCED_PRECISION_REDUCTION"]
    refused += ["TENSOR_CORE"] * (problem.dtype == FLOAT32 and settings.precision != "tf32")
    refused += _TRANSFORMS * (settings.precision == "exact")
    refused += ["NONDETERMINISTIC"] * settings.deterministic
    notes = engine.numbers("NUMERICAL_NOTE", _MOST_NOTES)
    if any(VALUES[f"NUMERICAL_NOTE_{name}"] in notes for name in refused):
        return False
    # An engine that is compiled at run time would make each new image size take seconds. Attention
    # has no others.
    behaviour = engine.numbers("BEHAVIOR_NOTE", _MOST_NOTES)
    compiles = VALUES["BEHAVIOR_NOTE_RUNTIME_COMPILATION"] in behaviour
    return not compiles or isinstance(problem, PlainAttention)


class Cudnn:
    """A cuDNN handle on the GPU's stream, which turns plans into routines."""

    def __init__(self, gpu: Gpu):
        self._api, self._handle = Api(), ctypes.c_void_p()
        self.version = self._api.version
        self._api.call("cudnnCreate", ctypes.byref(self._handle))
        self._api.call("cudnnSetStream", self._handle, gpu.stream.ptr)
        self._planner = Planner(self._api, self._handle)

    def routines(self, problem: CudnnProblem, settings: Settings) -> Iterator[Routine]:
        return (self._routine(problem, plan) for plan in self._planner.plans(problem, settings))

    def routine_with(self, problem: CudnnProblem, engine: Engine) -> Routine:
        return self._routine(problem, self._planner.plan_with(problem, engine))

    def _routine(self, problem: CudnnProblem, plan: _Plan) -> Routine:
        def run(pointers: Sequence[Pointer], workspace: Pointer) -> None:
            addresses = {role: x.ptr for role, x in zip(problem.roles, pointers, strict=True)}
            if isinstance(problem, PlainAttention):
                addresses[_SCALE] = ctypes.addressof(_ONE)
            pack = Descriptor(
                self._api,
                "VARIANT_PACK",
                UNIQUE_IDS=list(map(ord, addresses)),
                DATA_POINTERS=list(addresses.values()),
                WORKSPACE=workspace.ptr,
            )
            self._api.call(
                "cudnnBackendExecute", self._handle, plan.descriptor.pointer, pack.pointer
            )

        return Routine("cuDNN", run, plan.workspace_bytes, plan.engine)
