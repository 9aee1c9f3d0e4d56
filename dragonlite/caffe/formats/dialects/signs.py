"""Tests that tell a layer's fork from its wiring or its neighbours, where no field does."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from dragonlite.caffe.formats.dialects.fork import Sign
from dragonlite.errors import warn
from dragonlite.proto import Message


def bottoms(*counts: int) -> Sign:
    def sign(layer: Message, net: Sequence[Message]) -> str | None:
        count = len(layer.bottom)
        return f"has {count} bottom{'s' * (count != 1)}" if count in counts else None

    return sign


def tops(count: int) -> Sign:
    return lambda layer, net: f"has {count} tops" if len(layer.top) == count else None


def _makers(blob: str, net: Sequence[Message]) -> list[Message]:
    return [x for x in net if blob in x.top and blob not in x.bottom]


def dragon_bn(layer: Message, net: Sequence[Message]) -> str | None:
    blocks = [name for name in ("batch_norm_param", "scale_param") if layer.HasField(name)]
    return f"has {blocks[0]}" if blocks else None


def segnet_bn(layer: Message, net: Sequence[Message]) -> str | None:
    """The sign of SegNet's BN, which has two blobs where the other forks' have four."""
    bare = not layer.bn_param.ListFields() and not dragon_bn(layer, net)
    return "has two param blocks" if bare and len(layer.param) == 2 else None


def _boxes_in_ssd(p: Message) -> int:
    """How many boxes SSD's PriorBox puts in a cell, with the settings `p`."""
    ratios = {round(x, 5) for r in p.aspect_ratio for x in ((r, 1 / r) if p.flip and r else (r,))}
    return len(p.min_size) * len(ratios | {1}) + len(p.max_size)


def _predicts(boxes: Callable[[Message], int]) -> Sign:
    """The sign of a fork whose PriorBox puts `boxes(prior_box_param)` boxes in a cell.

    It holds if a convolution on the same bottom predicts offsets for that many, and none for as
    many as SSD would make.
    """

    def sign(layer: Message, net: Sequence[Message]) -> str | None:
        heads = [x for x in net if x.type == "Convolution" and x.bottom[:1] == layer.bottom[:1]]
        heads = [x for x in heads if "conf" not in x.name]  # scores can pass for offsets
        outputs, p = {x.convolution_param.num_output for x in heads}, layer.prior_box_param
        fits = 4 * boxes(p) in outputs and 4 * _boxes_in_ssd(p) not in outputs
        return f"needs {boxes(p)} boxes in a cell" if fits else None

    return sign


#: For each `min_size` that FaceBoxes makes denser, the number of boxes across a cell.
FACEBOXES_DENSITY = {32: 4, 64: 2}

faceboxes_priors = _predicts(
    lambda p: _boxes_in_ssd(p) + sum(FACEBOXES_DENSITY.get(x, 1) ** 2 - 1 for x in p.min_size)
)
textboxes_priors = _predicts(lambda p: 2 * _boxes_in_ssd(p))


def scales_flows(layer: Message, net: Sequence[Message]) -> str | None:
    """The sign of FlowNet's Eltwise, which scales one bottom. In other nets that is a mistake."""
    flows = any(x.type in ("Resample", "DataAugmentation", "Correlation") for x in net)
    return "has 1 bottom" if flows and len(layer.bottom) == 1 else None


def embeds_detected_classes(layer: Message, net: Sequence[Message]) -> str | None:
    regions = any(x.type in ("ROIPooling", "PSROIPooling") for x in net)
    chosen = any(x.type == "ArgMax" for name in layer.bottom for x in _makers(name, net))
    return "embeds the classes of regions" if regions and chosen else None


def darknet_pooling(layer: Message, net: Sequence[Message]) -> str | None:
    """The sign of Tiny YOLO's last pooling, which keeps its size so that an Upsample fits."""
    p = layer.pooling_param
    if (p.kernel_size, p.stride, p.pad, p.pad_h) != (2, 1, 0, 0):
        return None
    upsamples = any(x.type == "Upsample" and len(x.bottom) == 1 for x in net)
    return "must keep its bottom's size" if upsamples else None


def labelled_with_ssd_rows(layer: Message, net: Sequence[Message]) -> str | None:
    sources = [x for name in layer.bottom[1:2] for x in _makers(name, net)]
    rows = (
        x.type == "AnnotatedData" and not x.annotated_data_param.yolo_data_type for x in sources
    )
    return "reads SSD's rows of labels" if any(rows) else None


def crops_by_itself(layer: Message, net: Sequence[Message]) -> str | None:
    """The sign of HED's Crop, which works out its own offset.

    A net that pads beyond its first filter's reach means to crop that padding off. BVLC's Caffe
    runs such a net too, so without HED's data layer this only warns.
    """
    first = next((x.convolution_param for x in net if x.type == "Convolution"), None)
    if layer.HasField("crop_param") or not (first and first.kernel_size):
        return None
    padded = max(first.pad, default=0) > first.kernel_size[0]
    if padded and any(x.type == "ImageLabelmapData" for x in net):
        return "has no offset, though the net pads its input"
    if padded:
        warn(
            "the net pads its input, yet a Crop has no offset: Caffe crops from the corner, and "
            "s9xie/hed works the offset out",
            "for weights that were trained there, choose fork='hed', --fork or DRAGONLITE_FORK",
        )
    return None


def zooms_whole_sizes(layer: Message, net: Sequence[Message]) -> str | None:
    """The sign of OpenVINO's Interp, which gives n * zoom rows, not (n - 1) * zoom + 1."""
    if not layer.interp_param.HasField("zoom_factor") or len(layer.bottom) > 1:
        return None
    fits = _heights_agree(net, whole=True) and not _heights_agree(net, whole=False)
    return "must zoom whole sizes for the blobs to fit" if fits else None


def _heights_agree(net: Sequence[Message], whole: bool) -> bool:
    """Whether the bottoms of each Eltwise and Concat have one height, where heights are known.

    `whole` chooses OpenVINO's Interp in place of DeepLab's.
    """
    heights: dict[str, int | None] = {}
    for layer in net:
        known = [x for name in layer.bottom if (x := heights.get(name)) is not None]
        if layer.type in ("Eltwise", "Concat") and len(set(known)) > 1:
            return False
        first = heights.get(layer.bottom[0]) if layer.bottom else None
        heights |= dict.fromkeys(layer.top, _height(layer, first, whole))
    return True


def _height(layer: Message, height: int | None, whole: bool) -> int | None:
    if layer.type == "Input":
        return next((x.dim[2] for x in layer.input_param.shape if len(x.dim) == 4), None)
    if height is None:
        return None
    match layer.type:
        case "Convolution" | "Deconvolution":
            p = layer.convolution_param
            kernel, pad = p.kernel_h or [*p.kernel_size, 1][0], p.pad_h or [*p.pad, 0][0]
            stride, reach = p.stride_h or [*p.stride, 1][0] or 1, [*p.dilation, 1][0] * (kernel - 1)
            if layer.type == "Convolution":
                return int((height + 2 * pad - reach - 1) // stride + 1)
            return int((height - 1) * stride + reach + 1 - 2 * pad)
        case "Pooling" if not (p := layer.pooling_param).global_pooling:
            room = height + 2 * (p.pad_h or p.pad) - (p.kernel_h or p.kernel_size)
            stride = p.stride_h or p.stride or 1
            floors = p.round_mode == p.FLOOR or (p.HasField("ceil_mode") and not p.ceil_mode)
            return int((room if floors else room + stride - 1) // stride + 1)
        case "Interp" if (p := layer.interp_param).HasField("zoom_factor"):
            return int(height * p.zoom_factor if whole else (height - 1) * p.zoom_factor + 1)
    keeps = ("BatchNorm", "BN", "Scale", "ReLU", "PReLU", "ELU", "Eltwise", "Concat", "Dropout")
    return height if layer.type in keeps else None


def marks_sequences(layer: Message, net: Sequence[Message]) -> str | None:
    """The sign of the toolbox's decoder: it reads sequence indicators, and caffe_ocr's labels."""
    sources = [x.type for name in layer.bottom[1:] for x in _makers(name, net)]
    scored = any(x.type == "WarpCTCLoss" for x in net) or "Data" in sources
    return "has sequence indicators" if sources and not scored else None
