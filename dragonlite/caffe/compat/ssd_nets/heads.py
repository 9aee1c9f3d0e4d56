"""The two ends of an SSD net: its data, and its predictions for each prior box."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from dragonlite.caffe.compat.ssd_nets.blocks import ConvBNLayer, constant
from dragonlite.caffe.net_spec import NetSpec, Top, layers, params
from dragonlite.errors import ArgumentError
from dragonlite.proto import caffe_pb2


def CreateAnnotatedDataLayer(
    source: str,
    batch_size: int = 32,
    backend: int = params.Data.LMDB,
    output_label: bool = True,
    train: bool = True,
    label_map_file: str = "",
    anno_type: int | None = None,
    transform_param: Mapping[str, Any] | None = None,
    batch_sampler: Sequence[Mapping[str, Any]] = ({},),
) -> Any:
    """The tops of an AnnotatedData layer: images and boxes, or only the images."""
    annotated: dict[str, Any] = {
        "label_map_file": label_map_file,
        "batch_sampler": [*batch_sampler],
    }
    if anno_type is not None:
        annotated["anno_type"] = anno_type
    return layers.AnnotatedData(
        name="data",
        ntop=2 if output_label else 1,
        include={"phase": caffe_pb2.TRAIN if train else caffe_pb2.TEST},
        transform_param=dict(transform_param or {}),
        data_param={"batch_size": batch_size, "backend": backend, "source": source},
        annotated_data_param=annotated,
    )


def _listed(values: Sequence[Any], index: int) -> list[Any]:
    value = values[index] if values else []
    return list(value) if isinstance(value, list | tuple) else [value]


def _require_one_each(count: int, **lists: Sequence[Any]) -> None:
    for name, values in lists.items():
        if len(values) != count and (values or name == "min_sizes"):
            message = f"{name} has {len(values)} entries, and from_layers has {count}"
            raise ArgumentError(message, fix="give one for each layer")


def CreateMultiBoxHead(
    net: NetSpec,
    data_layer: str = "data",
    num_classes: int = 0,
    from_layers: Sequence[str] = (),
    use_objectness: bool = False,
    normalizations: Sequence[float] = (),
    use_batchnorm: bool = True,
    lr_mult: float = 1,
    use_scale: bool = True,
    min_sizes: Sequence[Any] = (),
    max_sizes: Sequence[Any] = (),
    prior_variance: Sequence[float] = (0.1,),
    aspect_ratios: Sequence[Any] = (),
    steps: Sequence[float] = (),
    img_height: int = 0,
    img_width: int = 0,
    share_location: bool = True,
    flip: bool = True,
    clip: bool = True,
    offset: float = 0.5,
    inter_layer_depth: Sequence[int] = (),
    kernel_size: int = 1,
    pad: int = 0,
    conf_postfix: str = "",
    loc_postfix: str = "",
    **bn_param: Any,
) -> list[Top]:
    """Add the predictions from each of `from_layers`, and return their concatenations.

    Those are `mbox_loc`, `mbox_conf`, `mbox_priorbox`, and perhaps `mbox_objectness`. A
    normalization of -1 is none. As in the fork, `use_scale` has no effect.
    """
    if num_classes < 1:
        raise ArgumentError(f"num_classes is {num_classes}", fix="count the background too")
    _require_one_each(
        len(from_layers),
        normalizations=normalizations,
        min_sizes=min_sizes,
        max_sizes=max_sizes,
        aspect_ratios=aspect_ratios,
        steps=steps,
        inter_layer_depth=inter_layer_depth,
    )
    shared: dict[str, Any] = {"clip": clip, "variance": [*prior_variance], "offset": offset}
    if img_height and img_width:
        sides = {"img_h": img_height, "img_w": img_width}
        shared |= {"img_size": img_height} if img_height == img_width else sides
    parts: dict[str, list[Top]] = {"loc": [], "conf": [], "priorbox": [], "objectness": []}
    bn_param["lr_mult"] = lr_mult

    def predict(bottom: str, part: str, postfix: str, outputs: int) -> None:
        name = f"{bottom}_mbox_{part}{postfix}"
        ConvBNLayer(
            net, bottom, name, use_batchnorm, False, outputs, kernel_size, pad, 1, **bn_param
        )
        net[f"{name}_perm"] = layers.Permute(net[name], order=[0, 2, 3, 1])
        net[f"{name}_flat"] = layers.Flatten(net[f"{name}_perm"], axis=1)
        parts[part].append(net[f"{name}_flat"])

    for index, bottom in enumerate(from_layers):
        if normalizations and normalizations[index] != -1:
            net[f"{bottom}_norm"] = layers.Normalize(
                net[bottom],
                scale_filler=constant(normalizations[index]),
                across_spatial=False,
                channel_shared=False,
            )
            bottom += "_norm"
        if inter_layer_depth and (depth := inter_layer_depth[index]) > 0:
            ConvBNLayer(
                net, bottom, f"{bottom}_inter", use_batchnorm, True, depth, 3, 1, 1, **bn_param
            )
            bottom += "_inter"
        least, most, ratios = (_listed(x, index) for x in (min_sizes, max_sizes, aspect_ratios))
        priors = len(least) * (1 + bool(most) + len(ratios) * (2 if flip else 1))
        predict(bottom, "loc", loc_postfix, priors * 4 * (1 if share_location else num_classes))
        predict(bottom, "conf", conf_postfix, priors * num_classes)
        fields = shared | {"min_size": least, "max_size": most}
        fields |= {"aspect_ratio": ratios, "flip": flip} if ratios else {}
        fields |= {"step": steps[index]} if steps and steps[index] else {}
        net[f"{bottom}_mbox_priorbox"] = layers.PriorBox(net[bottom], net[data_layer], **fields)
        parts["priorbox"].append(net[f"{bottom}_mbox_priorbox"])
        if use_objectness:
            predict(bottom, "objectness", "", priors * 2)
    for part, tops in parts.items():
        if tops:
            net[f"mbox_{part}"] = layers.Concat(*tops, axis=2 if part == "priorbox" else 1)
    return [net[f"mbox_{part}"] for part, tops in parts.items() if tops]
