"""The classifiers that SSD is built on. Each function adds to `net`, and returns it."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from dragonlite.caffe.compat.ssd_nets.blocks import (
    ConvBNLayer,
    InceptionTower,
    ResBody,
    rates,
    with_bias,
)
from dragonlite.caffe.net_spec import NetSpec, Top, layers, params

_MAX, _AVE = params.Pooling.MAX, params.Pooling.AVE


class _Chain:
    """Adds layers to a net, each after the last."""

    def __init__(self, net: NetSpec, bottom: str):
        self.net, self.top = net, net[bottom]

    def add(self, name: str, kind: str, **fields: Any) -> None:
        self.net[name] = self.top = getattr(layers, kind)(self.top, **fields)

    def convolve(self, name: str, outputs: int, kernel: int, **fields: int) -> None:
        self.add(
            name, "Convolution", num_output=outputs, kernel_size=kernel, **fields, **with_bias()
        )

    def pool(self, name: str, kernel: int, stride: int, **fields: int) -> None:
        self.add(name, "Pooling", pool=_MAX, kernel_size=kernel, stride=stride, **fields)

    def rectify(self, tag: object) -> None:
        self.add(f"relu{tag}", "ReLU", in_place=True)

    def classify(self, fc6: dict[str, int] | None, dropout: bool) -> None:
        """Add fc6 and fc7: convolutions if `fc6` has the first one's settings."""
        for tag in (6, 7):
            if fc6 is None:
                self.add(f"fc{tag}", "InnerProduct", num_output=4096)
            else:
                self.convolve(f"fc{tag}", **fc6)
                fc6 = {"outputs": fc6["outputs"], "kernel": 1}
            self.rectify(tag)
            if dropout:
                self.net[f"drop{tag}"] = layers.Dropout(self.top, dropout_ratio=0.5, in_place=True)

    def frozen(self, names: Collection[str]) -> NetSpec:
        for name in names:
            if name in self.net:
                self.net.update(name, with_bias() | {"param": [rates(0)] * 2})
        return self.net


def ZFNetBody(
    net: NetSpec,
    from_layer: str,
    need_fc: bool = True,
    fully_conv: bool = False,
    reduced: bool = False,
    dilated: bool = False,
    dropout: bool = True,
    need_fc8: bool = False,
    freeze_layers: Collection[str] = (),
) -> NetSpec:
    chain = _Chain(net, from_layer)
    lrn = {"local_size": 3, "alpha": 0.00005, "beta": 0.75}
    lrn |= {"norm_region": params.LRN.WITHIN_CHANNEL, "engine": params.LRN.CAFFE}
    for tag, outputs, kernel in (1, 96, 7), (2, 256, 5):
        chain.convolve(f"conv{tag}", outputs, kernel, pad=kernel // 2, stride=2)
        chain.rectify(tag)
        chain.add(f"norm{tag}", "LRN", **lrn)
        chain.pool(f"pool{tag}", 3, 2, pad=1)
    for tag, outputs in (3, 384), (4, 384), (5, 256):
        chain.convolve(f"conv{tag}", outputs, 3, pad=1)
        chain.rectify(tag)
    if need_fc:
        chain.pool("pool5", 3, 1 if dilated else 2, pad=1)
        fc6 = {"outputs": 1024, "kernel": 3} if reduced else {"outputs": 4096, "kernel": 6}
        fc6["pad"] = 5 if dilated else 2
        if dilated or reduced:
            fc6["dilation"] = 5 if dilated and reduced else 2
        chain.classify(fc6 if fully_conv else None, dropout)
    if need_fc8:
        if fully_conv:
            chain.convolve("fc8", 1000, 1)
        else:
            chain.add("fc8", "InnerProduct", num_output=1000)
        chain.add("prob", "Softmax")
    return chain.frozen(freeze_layers)


def VGGNetBody(
    net: NetSpec,
    from_layer: str,
    need_fc: bool = True,
    fully_conv: bool = False,
    reduced: bool = False,
    dilated: bool = False,
    nopool: bool = False,
    dropout: bool = True,
    freeze_layers: Collection[str] = (),
    dilate_pool4: bool = False,
) -> NetSpec:
    """VGG-16. With `nopool`, strided convolutions take the place of pooling."""
    chain, dilation = _Chain(net, from_layer), 2 if dilate_pool4 and not nopool else 1
    for stage, (outputs, depth) in enumerate([(64, 2), (128, 2), (256, 3), (512, 3), (512, 3)], 1):
        window = {"pad": dilation, "dilation": dilation} if stage == 5 else {"pad": 1}
        for index in range(1, depth + 1):
            chain.convolve(f"conv{stage}_{index}", outputs, 3, **window)
            chain.rectify(f"{stage}_{index}")
        if stage == 5 and not need_fc:
            return chain.frozen(freeze_layers)
        keeps_size = (stage == 4 and dilation > 1) or (stage == 5 and dilated)
        if nopool:
            stride = 1 if keeps_size else 2
            chain.convolve(f"conv{stage}_{depth + 1}", outputs, 3, pad=1, stride=stride)
        elif keeps_size:
            chain.pool(f"pool{stage}", 3, 1, pad=1)
        else:
            chain.pool(f"pool{stage}", 2, 2)
    dilation *= (3 if reduced else 1) * (2 if dilated else 1)
    fc6 = {"outputs": 1024, "kernel": 3} if reduced else {"outputs": 4096, "kernel": 7}
    fc6 |= {"pad": fc6["kernel"] // 2 * dilation, "dilation": dilation}
    chain.classify(fc6 if fully_conv else None, dropout)
    return chain.frozen(freeze_layers)


def _resnet(
    net: NetSpec,
    bottom: str,
    depths: tuple[int, int],
    pooled: bool,
    dilated: bool,
    bn: dict[str, Any],
) -> NetSpec:
    """Add a ResNet. `depths` are the numbers of blocks that follow res3a and res4a."""
    naming: dict[str, Any] = {
        "bn_prefix": "bn_",
        "bn_postfix": "",
        "scale_prefix": "scale_",
        "scale_postfix": "",
    }
    ConvBNLayer(net, bottom, "conv1", True, True, 64, 7, 3, 2, **bn | naming)
    _Chain(net, "conv1").pool("pool1", 3, 2)
    numbered = [[f"b{index + 1}" for index in range(depth)] for depth in depths]
    bottom = "pool1"
    for stage, later in enumerate([["b", "c"], *numbered, ["b", "c"]], 2):
        width, dilation = 16 << stage, 2 if dilated and stage == 5 else 1
        for tag in ["a", *later]:
            stride = 2 if tag == "a" and stage > 2 and dilation == 1 else 1
            ResBody(
                net,
                bottom,
                f"{stage}{tag}",
                width,
                width,
                4 * width,
                stride,
                tag == "a",
                dilation,
                **bn,
            )
            bottom = f"res{stage}{tag}"
    if pooled:
        net["pool5"] = layers.Pooling(net[bottom], pool=_AVE, global_pooling=True)
    return net


def ResNet101Body(
    net: NetSpec,
    from_layer: str,
    use_pool5: bool = True,
    use_dilation_conv5: bool = False,
    **bn_param: Any,
) -> NetSpec:
    return _resnet(net, from_layer, (3, 22), use_pool5, use_dilation_conv5, bn_param)


def ResNet152Body(
    net: NetSpec,
    from_layer: str,
    use_pool5: bool = True,
    use_dilation_conv5: bool = False,
    **bn_param: Any,
) -> NetSpec:
    return _resnet(net, from_layer, (7, 35), use_pool5, use_dilation_conv5, bn_param)


def _conv(outputs: int, height: int = 1, width: int = 0, stride: int = 1) -> dict[str, Any]:
    """A convolution of Inception's. It is padded to keep the size unless it strides."""
    kernel = [height, width or height]
    pad = [side // 2 if stride == 1 else 0 for side in kernel]
    return {"num_output": outputs, "kernel_size": kernel, "pad": pad, "stride": stride}


def _pool(method: int, stride: int = 1) -> dict[str, Any]:
    return {"name": "pool", "pool": method, "kernel_size": 3, "pad": 2 - stride, "stride": stride}


class _Inception:
    """Adds Inception's modules to a net, each after the last."""

    def __init__(self, net: NetSpec, bottom: str, bn: dict[str, Any]):
        self.net, self.bottom, self._bn = net, bottom, bn
        self._count = 0

    @property
    def _name(self) -> str:
        return f"mixed_{self._count}" if self._count else "mixed"

    def tower(self, suffix: str, *steps: dict[str, Any]) -> Top:
        names = iter(["conv", *(f"conv_{index}" for index in range(1, len(steps)))])
        named = [step if "name" in step else step | {"name": next(names)} for step in steps]
        return InceptionTower(self.net, self.bottom, self._name + suffix, named, **self._bn)

    def forked(self, suffix: str, *steps: dict[str, Any]) -> Top:
        """A tower that ends in a 1x3 and a 3x1 convolution, side by side."""
        self.tower(suffix, *steps)
        stem = self.net.keys()[-4]  # the last convolution, before its BatchNorm, Bias and ReLU
        name = f"{self._name}{suffix}/mixed"
        ends = [_conv(384, 1, 3) | {"name": "conv"}, _conv(384, 3, 1) | {"name": "conv_1"}]
        tops = [InceptionTower(self.net, stem, name, [end], **self._bn) for end in ends]
        joined: Top = layers.Concat(*tops, axis=1)
        self.net[name] = joined
        return joined

    def join(self, *towers: Top) -> None:
        self.bottom = f"{self._name}/join"
        self.net[self.bottom] = layers.Concat(*towers, axis=1)
        self._count += 1


def InceptionV3Body(
    net: NetSpec, from_layer: str, output_pred: bool = False, **bn_param: Any
) -> NetSpec:
    stem = [("conv", 32, 3, 0, 2), ("conv_1", 32, 3, 0, 1), ("conv_2", 64, 3, 1, 1)]
    for pool, convolutions in (
        ("pool", stem),
        ("pool_1", [("conv_3", 80, 1, 0, 1), ("conv_4", 192, 3, 0, 1)]),
    ):
        for name, outputs, kernel, pad, stride in convolutions:
            ConvBNLayer(
                net,
                from_layer,
                name,
                True,
                True,
                outputs,
                kernel,
                pad,
                stride,
                use_scale=False,
                **bn_param,
            )
            from_layer = name
        _Chain(net, from_layer).pool(pool, 3, 2, pad=0)
        from_layer = pool
    modules = _Inception(net, from_layer, bn_param)
    tower = modules.tower
    for pooled in 32, 64, 64:
        modules.join(
            tower("", _conv(64)),
            tower("/tower", _conv(48), _conv(64, 5)),
            tower("/tower_1", _conv(64), _conv(96, 3), _conv(96, 3)),
            tower("/tower_2", _pool(_AVE), _conv(pooled)),
        )
    modules.join(
        tower("", _conv(384, 3, stride=2)),
        tower("/tower", _conv(64), _conv(96, 3), _conv(96, 3, stride=2)),
        tower("", _pool(_MAX, 2)),
    )
    for width in 128, 160, 160, 192:
        across, down = _conv(width, 1, 7), _conv(width, 7, 1)
        modules.join(
            tower("", _conv(192)),
            tower("/tower", _conv(width), across, _conv(192, 7, 1)),
            tower("/tower_1", _conv(width), down, across, down, _conv(192, 1, 7)),
            tower("/tower_2", _pool(_AVE), _conv(192)),
        )
    modules.join(
        tower("/tower", _conv(192), _conv(320, 3, stride=2)),
        tower("/tower_1", _conv(192), _conv(192, 1, 7), _conv(192, 7, 1), _conv(192, 3, stride=2)),
        tower("", _pool(_MAX, 2)),
    )
    for method in _AVE, _MAX:
        modules.join(
            tower("", _conv(320)),
            modules.forked("/tower", _conv(384)),
            modules.forked("/tower_1", _conv(448), _conv(384, 3)),
            tower("/tower_2", _pool(method), _conv(192)),
        )
    if output_pred:
        chain = _Chain(net, modules.bottom)
        chain.add("pool_3", "Pooling", pool=_AVE, kernel_size=8, pad=0, stride=1)
        chain.add("softmax", "InnerProduct", num_output=1008)
        chain.add("softmax_prob", "Softmax")
    return net
