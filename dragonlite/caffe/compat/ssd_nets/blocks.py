"""Convolutions with their normalisation, residual blocks and Inception's towers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from dragonlite.caffe.net_spec import NetSpec, Top, layers
from dragonlite.errors import ArgumentError


def UnpackVariable(var: Any, num: int) -> list[Any]:
    """`num` values, from that many or from one."""
    values = list(var) if isinstance(var, list | tuple) else [var]
    if len(values) not in (1, num):
        raise ArgumentError(f"{var!r} has {len(values)} values", fix=f"give one, or {num}")
    return values if len(values) == num else values * num


def constant(value: float) -> dict[str, Any]:
    return {"type": "constant", "value": value}


def rates(lr_mult: float, decay_mult: float = 0) -> dict[str, float]:
    return {"lr_mult": lr_mult, "decay_mult": decay_mult}


def with_bias(lr_mult: float = 1) -> dict[str, Any]:
    """The fields of a convolution that no normalisation follows."""
    return {
        "param": [rates(lr_mult, 1), rates(2 * lr_mult)],
        "weight_filler": {"type": "xavier"},
        "bias_filler": constant(0),
    }


def _window(**settings: Any) -> dict[str, int]:
    pairs = {name: UnpackVariable(value, 2) for name, value in settings.items()}
    if all(height == width for height, width in pairs.values()):
        return {name: pair[0] for name, pair in pairs.items()}
    return {
        f"{name.removesuffix('_size')}_{axis}": value
        for name, pair in pairs.items()
        for axis, value in zip("hw", pair, strict=True)
    }


def ConvBNLayer(
    net: NetSpec,
    from_layer: str,
    out_layer: str,
    use_bn: bool,
    use_relu: bool,
    num_output: int,
    kernel_size: int | Sequence[int],
    pad: int | Sequence[int],
    stride: int | Sequence[int],
    dilation: int = 1,
    use_scale: bool = True,
    lr_mult: float = 1,
    conv_prefix: str = "",
    conv_postfix: str = "",
    bn_prefix: str = "",
    bn_postfix: str = "_bn",
    scale_prefix: str = "",
    scale_postfix: str = "_scale",
    bias_prefix: str = "",
    bias_postfix: str = "_bias",
    **bn_params: Any,
) -> None:
    """Add a convolution; with `use_bn`, BatchNorm and a Scale or a Bias; and perhaps a ReLU.

    `bn_params` are `eps`, `moving_average_fraction` and `use_global_stats`. The last also stops
    the Scale or the Bias from learning.
    """
    fields = with_bias(lr_mult)
    if use_bn:
        filler = {"type": "gaussian", "std": 0.01}
        fields = {"param": [rates(lr_mult, 1)], "weight_filler": filler, "bias_term": False}
    fields |= _window(kernel_size=kernel_size, pad=pad, stride=stride)
    if dilation > 1:
        fields["dilation"] = dilation
    name = conv_prefix + out_layer + conv_postfix
    net[name] = layers.Convolution(net[from_layer], num_output=num_output, **fields)
    if use_bn:
        fields = {"param": [rates(0)] * 3, "eps": bn_params.get("eps", 0.001)}
        if bn_params.get("use_global_stats"):
            fields["use_global_stats"], lr_mult = True, 0
        else:
            fields["moving_average_fraction"] = bn_params.get("moving_average_fraction", 0.999)
        normalised = layers.BatchNorm(net[name], in_place=True, **fields)
        net[bn_prefix + out_layer + bn_postfix] = normalised
        if use_scale:
            net[scale_prefix + out_layer + scale_postfix] = layers.Scale(
                normalised,
                in_place=True,
                bias_term=True,
                param=[rates(lr_mult)] * 2,
                filler=constant(1),
                bias_filler=constant(0),
            )
        else:
            net[bias_prefix + out_layer + bias_postfix] = layers.Bias(
                normalised, in_place=True, param=[rates(lr_mult)], filler=constant(0)
            )
    if use_relu:
        net[f"{name}_relu"] = layers.ReLU(net[name], in_place=True)


def ResBody(
    net: NetSpec,
    from_layer: str,
    block_name: str,
    out2a: int,
    out2b: int,
    out2c: int,
    stride: int,
    use_branch1: bool,
    dilation: int = 1,
    **bn_param: Any,
) -> None:
    """Add the bottleneck block `res<block_name>`. `use_branch1` projects its shortcut."""
    name = f"res{block_name}"
    naming: dict[str, Any] = {"conv_prefix": f"{name}_", "bn_postfix": "", "scale_postfix": ""}
    naming |= {"bn_prefix": f"bn{block_name}_", "scale_prefix": f"scale{block_name}_"}
    convolve: Callable[..., None] = functools.partial(ConvBNLayer, net, **naming, **bn_param)

    def branch(bottom: str, tag: str, relu: bool, *sizes: int) -> str:
        """Add one convolution and return its name. `sizes` are ConvBNLayer's from `num_output`."""
        convolve(bottom, f"branch{tag}", True, relu, *sizes)
        return f"{name}_branch{tag}"

    shortcut = branch(from_layer, "1", False, out2c, 1, 0, stride) if use_branch1 else from_layer
    last = branch(from_layer, "2a", True, out2a, 1, 0, stride)
    last = branch(last, "2b", True, out2b, 3, dilation, 1, dilation)
    last = branch(last, "2c", False, out2c, 1, 0, 1)
    net[name] = layers.Eltwise(net[shortcut], net[last])
    net[f"{name}_relu"] = layers.ReLU(net[name], in_place=True)


def InceptionTower(
    net: NetSpec,
    from_layer: str,
    tower_name: str,
    layer_params: Sequence[Mapping[str, Any]],
    **bn_param: Any,
) -> Top:
    """Add a chain of layers. One whose name has "pool" in it pools, and the others convolve."""
    for given in layer_params:
        fields = dict(given)
        name = f"{tower_name}/{fields.pop('name')}"
        if "pool" in name:
            net[name] = layers.Pooling(net[from_layer], **fields)
        else:
            ConvBNLayer(net, from_layer, name, True, True, use_scale=False, **fields | bn_param)
        from_layer = name
    top: Top = net[from_layer]
    return top
