"""Who is measured. Each module has `build(workload, **options)`, which returns a `Step`."""

from __future__ import annotations

import importlib
from dataclasses import dataclass, field

from workloads import Step, Workload


@dataclass(frozen=True)
class Contender:
    #: The package that it needs.
    package: str
    #: Imported only by the contender's own process, so that no two share a thread pool.
    module: str
    options: dict[str, object] = field(default_factory=dict)

    def build(self, workload: Workload) -> Step:
        module = importlib.import_module(f"{__name__}.{self.module}")
        step: Step = module.build(workload, **self.options)
        return step


SUBJECT = "dragonlite"
CONTENDERS = {
    SUBJECT: Contender("dragonlite", "pycaffe"),
    "torch-nchw": Contender("torch", "pytorch", {"channels_last": False}),
    "torch-nhwc": Contender("torch", "pytorch", {"channels_last": True}),
}
