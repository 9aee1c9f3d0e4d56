"""Who is measured. Each module has `build(workload, **options)`, which returns a `Step`."""

from __future__ import annotations

import importlib
import os
from dataclasses import dataclass, field
from importlib.util import find_spec

from workloads import Gpt, Step, Workload

_GPT_MODULES = {"pycaffe": "scripted_gpt", "pytorch": "pytorch_gpt"}


@dataclass(frozen=True)
class Contender:
    #: The package that it needs. Real Caffe has a Python of its own.
    package: str | None
    #: Imported only by the contender's own process, so that no two share a thread pool.
    module: str
    options: dict[str, object] = field(default_factory=dict)
    #: The values of `Workload.trains` that it takes.
    trains: tuple[bool, ...] = (True, False)
    precisions: tuple[str, ...] = ("float32",)

    @property
    def available(self) -> bool:
        return bool(find_spec(self.package) if self.package else os.environ.get("CAFFE_PYTHON"))

    def runs(self, workload: Workload | Gpt, precision: str) -> bool:
        scripted = self.module in _GPT_MODULES and "by_layer" not in self.options
        able = scripted or not isinstance(workload, Gpt)
        return able and workload.trains in self.trains and precision in self.precisions

    def build(self, workload: Workload | Gpt) -> Step:
        name = _GPT_MODULES[self.module] if isinstance(workload, Gpt) else self.module
        module = importlib.import_module(f"{__name__}.{name}")
        step: Step = module.build(workload, **self.options)
        return step


SUBJECT = "dragonlite"
PRECISIONS = ("float32", "bfloat16", "int8")
_FLOATS = PRECISIONS[:2]
CONTENDERS = {
    SUBJECT: Contender("dragonlite", "pycaffe", precisions=PRECISIONS),
    "torch-nchw": Contender("torch", "pytorch", {"channels_last": False}, precisions=_FLOATS),
    "torch-nhwc": Contender("torch", "pytorch", {"channels_last": True}, precisions=_FLOATS),
    "torch-compile": Contender("torch", "pytorch", {"channels_last": True, "compiled": True}),
    "onnxruntime": Contender("onnxruntime", "onnx_runtime", {}, (False,), ("float32", "int8")),
    "openvino": Contender("openvino", "open_vino", {}, (False,), PRECISIONS),
    "opencv": Contender("cv2", "opencv", trains=(False,)),
    "caffe": Contender(None, "real_caffe"),
    "by-layer": Contender("dragonlite", "pycaffe", {"by_layer": True}, trains=(True,)),
    "recompute": Contender("dragonlite", "pycaffe", {"recompute": True}, (True,), _FLOATS),
}
