"""Region proposals: PVANet's layer, and a stand-in for Faster R-CNN's Python layer."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.operator_layer import LayerOp
from dragonlite.caffe.engine.registry import LayerType, layer
from dragonlite.caffe.forks.checks import require_positive
from dragonlite.core.dtypes import FLOAT32
from dragonlite.core.memory import Array
from dragonlite.core.sizes import symbol
from dragonlite.errors import blaming
from dragonlite.graph.op import Spec
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.proposals import AnchorGrid, Proposals, anchor_sizes

_BLOCK = "proposal_param"

# Faster R-CNN's defaults. The counts are of boxes before and after suppression.
_BASE, _RATIOS, _SCALES = 16, (0.5, 1, 2), (8, 16, 32)
_TRAIN_COUNTS, _TEST_COUNTS = (12000, 2000), (6000, 300)

# One entry of a flat YAML mapping, whose value is a number or a list of them.
_ENTRY = re.compile(
    r"""[\s,{]* ['"]?(\w+)['"]? \s*:\s* (?:!!python/\w+\s*)?
        (\[[^\]]*\] | \([^)]*\) | [^\s,}]+) [\s,}]*""",
    re.VERBOSE,
)


@dataclass(frozen=True)
class Proposal(LayerOp):
    """Regions and their scores, from any feature maps and then scores, offsets and image sizes."""

    proposals: Proposals

    def initial_shapes(self, *shapes: tuple[int, ...]) -> Sequence[tuple[int, ...]]:
        scores, offsets, _ = shapes[-3:]
        images = (*scores[:1], 3)  # its declared shape may be a placeholder: a pass checks it
        self.proposals.check(scores, offsets, images, shapes[: len(self.proposals.grids)])
        return [(1, 5), (1, 1, 1, 1)]

    def results(self, *inputs: Tensor) -> Sequence[Spec]:
        count = symbol("the count of regions", self.proposals.after or 300)
        return [Spec((count, 5), FLOAT32), Spec((count, 1), FLOAT32)]

    def reference(self, *inputs: Array) -> Any:
        maps = [x.shape for x in inputs[: len(self.proposals.grids)]]
        scores, offsets, images = inputs[-3:]
        rows = self.proposals(scores, offsets, images, maps)
        return [rows[:, :5], rows[:, 5:]]


@layer("Proposal", 3, (1, 2), kind="operator", constants=range(3))
def proposal(ctx: LayerContext) -> Proposal:
    p = ctx.proto.proposal_param
    require_positive(ctx, _BLOCK, "feat_stride", "base_size", "ratio", "scale")
    sizes = anchor_sizes(p.base_size, p.ratio or _RATIOS, p.scale or _SCALES, halves_up=True)
    grid = AnchorGrid(p.feat_stride, p.base_size, sizes)
    counts = p.pre_nms_topn or None, p.post_nms_topn or None
    return Proposal(Proposals((grid,), *counts, p.nms_thresh, p.min_size))


def _rpn_settings(ctx: LayerContext) -> dict[str, Sequence[float]]:
    """The stride, ratios and scales in the `param_str` of Faster R-CNN's Python layer."""
    text, field = ctx.proto.python_param.param_str.strip(), "python_param.param_str"
    settings: dict[str, Sequence[float]] = {
        "feat_stride": [16],
        "ratios": _RATIOS,
        "scales": _SCALES,
    }
    fix = (
        "the built-in proposal layer takes numbers for feat_stride, ratios and scales; "
        "for more, put your own rpn package on PYTHONPATH"
    )
    if _ENTRY.sub("", text):
        raise ctx.error(f"param_str {text!r} cannot be read", field, fix)
    for name, written in _ENTRY.findall(text):
        try:
            value = ast.literal_eval(written)
            values = [float(x) for x in (value if isinstance(value, list | tuple) else [value])]
        except (ValueError, SyntaxError, TypeError):
            values = []
        one_stride = name != "feat_stride" or (len(values) == 1 and 1 <= values[0] < 2**31)
        if name not in settings or not values or not one_stride:
            raise ctx.error(f"param_str has {name}: {written}", field, fix)
        settings[name] = values
    return settings


def _rpn_proposal(ctx: LayerContext) -> Proposal:
    settings = _rpn_settings(ctx)
    with blaming(ctx.origin("python_param.param_str")):
        sizes = anchor_sizes(_BASE, settings["ratios"], settings["scales"])
    grid = AnchorGrid(int(settings["feat_stride"][0]), _BASE, sizes)
    return Proposal(Proposals((grid,), *(_TRAIN_COUNTS if ctx.training else _TEST_COUNTS)))


PYTHON_PROPOSAL = LayerType("operator", _rpn_proposal, 3, (1, 2))
