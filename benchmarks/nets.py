"""The measured nets. Each takes the layers so far and its input, and returns its scores."""

from __future__ import annotations

from layers import Layers


def lenet(n: Layers, x: str) -> str:
    for outputs in (20, 50):
        x = n.pool(n.conv(x, outputs, 5), "MAX", 2, 2)
    return n.dense(n.relu(n.dense(x, 500)), 10)


def cifar_quick(n: Layers, x: str) -> str:
    x = n.relu(n.pool(n.conv(x, 32, 5, pad=2), "MAX", 3, 2))
    for outputs in (32, 64):
        x = n.pool(n.relu(n.conv(x, outputs, 5, pad=2)), "AVE", 3, 2)
    return n.dense(n.dense(x, 64), 10)


def _normed(n: Layers, x: str, outputs: int, kernel: int, **options: int) -> str:
    """A convolution that keeps the size, with BatchNorm."""
    pad = kernel // 2 * options.get("dilation", 1)
    return n.batch_norm(n.conv(x, outputs, kernel, pad=pad, bias_term=False, **options))


def _unit(n: Layers, x: str, outputs: int, kernel: int, **options: int) -> str:
    return n.relu(_normed(n, x, outputs, kernel, **options))


def _classify(n: Layers, x: str, classes: int = 1000) -> str:
    return n.dense(n.global_pool(x), classes)


def resnet(n: Layers, x: str, depths: tuple[int, ...], bottleneck: bool) -> str:
    x = n.pool(_unit(n, x, 64, 7, stride=2), "MAX", 3, 2)
    for stage, depth in enumerate(depths):
        width = 64 << stage
        outputs = 4 * width if bottleneck else width
        for block in range(depth):
            stride = 2 if stage and not block else 1
            y = _unit(n, x, width, 1 if bottleneck else 3, stride=stride)
            y = (
                _normed(n, _unit(n, y, width, 3), outputs, 1)
                if bottleneck
                else _normed(n, y, width, 3)
            )
            if not block and (stage or bottleneck):
                x = _normed(n, x, outputs, 1, stride=stride)
            x = n.relu(n.sum(x, y))
    return _classify(n, x)


def resnet18(n: Layers, x: str) -> str:
    return resnet(n, x, (2, 2, 2, 2), bottleneck=False)


def resnet50(n: Layers, x: str) -> str:
    return resnet(n, x, (3, 4, 6, 3), bottleneck=True)


def mobilenet(n: Layers, x: str) -> str:
    x, channels = _unit(n, x, 32, 3, stride=2), 32
    for outputs in (64, 128, 128, 256, 256, *[512] * 6, 1024, 1024):
        stride = 2 if outputs > max(channels, 64) else 1
        x = _unit(n, _unit(n, x, channels, 3, stride=stride, group=channels), outputs, 1)
        channels = outputs
    return _classify(n, x)


def squeezenet(n: Layers, x: str) -> str:
    x = n.relu(n.conv(x, 64, 3, stride=2))
    for stage in ((16, 16), (32, 32), (48, 48, 64, 64)):
        x = n.pool(x, "MAX", 3, 2)
        for width in stage:
            x = n.relu(n.conv(x, width, 1))
            x = n.concat(*(n.relu(n.conv(x, 4 * width, size, pad=size // 2)) for size in (1, 3)))
    return n.global_pool(n.relu(n.conv(x, 1000, 1)))


def lstm(n: Layers, x: str) -> str:
    cont = n.input("cont", n.inputs[x][:2])
    return n.dense(n.lstm(n.lstm(x, cont, 256), cont, 256), 96, axis=2)


def pnet(n: Layers, x: str) -> str:
    """MTCNN's first stage, which takes any image of 12 x 12 or more."""
    x = n.pool(n.relu(n.conv(x, 10, 3), "PReLU"), "MAX", 2, 2)
    for outputs in (16, 32):
        x = n.relu(n.conv(x, outputs, 3), "PReLU")
    n.conv(x, 4, 1)
    return n.softmax(n.conv(x, 2, 1))


def rnet(n: Layers, x: str) -> str:
    """MTCNN's second stage, which takes as many 24 x 24 crops as the first has found."""
    for outputs in (28, 48):
        x = n.pool(n.relu(n.conv(x, outputs, 3), "PReLU"), "MAX", 3, 2)
    x = n.relu(n.dense(n.relu(n.conv(x, 64, 2), "PReLU"), 128), "PReLU")
    n.dense(x, 4)
    return n.softmax(n.dense(x, 2))


# The rest are small nets of other kinds, which show whether the speed is general.


def inception(n: Layers, x: str) -> str:
    def branch(y: str, *steps: tuple[int, int]) -> str:
        for outputs, kernel in steps:
            y = n.relu(n.conv(y, outputs, kernel, pad=kernel // 2))
        return y

    x = n.pool(n.relu(n.conv(x, 64, 7, stride=2, pad=3)), "MAX", 3, 2)
    x = n.pool(branch(x, (64, 1), (192, 3)), "MAX", 3, 2)
    for one, thin, three, thinner, five in ((64, 96, 128, 16, 32), (128, 128, 192, 32, 96)):
        x = n.concat(
            branch(x, (one, 1)),
            branch(x, (thin, 1), (three, 3)),
            branch(x, (thinner, 1), (five, 5)),
            branch(n.pool(x, "MAX", 3, 1, 1), (one // 2, 1)),
        )
    return _classify(n, x, 100)


def densenet(n: Layers, x: str) -> str:
    x = n.pool(_unit(n, x, 64, 7, stride=2), "MAX", 3, 2)
    for outputs in (96, 112):
        for _ in range(4):
            y = n.conv(n.relu(n.batch_norm(x)), 128, 1, bias_term=False)
            x = n.concat(x, n.conv(n.relu(n.batch_norm(y)), 32, 3, pad=1, bias_term=False))
        x = n.pool(n.conv(n.relu(n.batch_norm(x)), outputs, 1, bias_term=False), "AVE", 2, 2)
    return _classify(n, x, 100)


def inverted(n: Layers, x: str) -> str:
    """MobileNet 2's blocks."""
    x, channels = _unit(n, x, 16, 3, stride=2), 16
    for outputs in (24, 24, 32, 32, 64, 64, 64):
        wide, stride = 6 * channels, 1 if outputs == channels else 2
        y = _unit(n, _unit(n, x, wide, 1), wide, 3, stride=stride, group=wide)
        y = _normed(n, y, outputs, 1)
        x, channels = n.sum(x, y) if stride == 1 else y, outputs
    return _classify(n, x, 100)


def grouped(n: Layers, x: str) -> str:
    """ResNeXt's blocks."""
    x = _unit(n, x, 64, 7, stride=2)
    for width in (128, 256):
        x = _unit(n, n.pool(x, "MAX", 3, 2), 2 * width, 1)
        y = _unit(n, _unit(n, x, width, 1), width, 3, group=32)
        x = n.relu(n.sum(x, _normed(n, y, 2 * width, 1)))
    return _classify(n, x, 100)


def dilated(n: Layers, x: str) -> str:
    x = _unit(n, _unit(n, x, 32, 3, stride=2), 96, 3, stride=2)
    for gap in (2, 4, 8):
        x = n.relu(n.conv(x, 96, 3, pad=gap, dilation=gap))
    return _classify(n, x, 100)


def alexnet(n: Layers, x: str) -> str:
    x = n.pool(n.lrn(n.relu(n.conv(x, 96, 11, stride=4))), "MAX", 3, 2)
    x = n.pool(n.lrn(n.relu(n.conv(x, 256, 5, pad=2, group=2))), "MAX", 3, 2)
    for outputs, group in ((384, 1), (384, 2), (256, 2)):
        x = n.relu(n.conv(x, outputs, 3, pad=1, group=group))
    return n.dense(n.relu(n.dense(n.pool(x, "MAX", 3, 2), 1024)), 100)


def hourglass(n: Layers, x: str) -> str:
    for outputs in (32, 64, 128):
        x = n.relu(n.conv(x, outputs, 3, stride=2, pad=1), "PReLU")
    for outputs in (64, 32, 16):
        x = n.relu(n.conv(x, outputs, 4, "Deconvolution", stride=2, pad=1), "PReLU")
    return _classify(n, x, 10)


def odd(n: Layers, x: str) -> str:
    for outputs, kernel in ((13, 5), (37, 3), (75, 3)):
        x = n.pool(n.relu(n.conv(x, outputs, kernel, pad=1)), "MAX", 3, 2)
    return n.dense(n.relu(n.dense(n.relu(n.conv(x, 45, 1)), 101)), 11)


def dense(n: Layers, x: str) -> str:
    for outputs in (1024, 512, 256):
        x = n.relu(n.dense(x, outputs))
    return n.dense(x, 10)
