"""Models of today's kinds in PyTorch, with random weights. Six are those of `transformers`."""

from __future__ import annotations

from collections.abc import Callable

import torch
import transformers
from torch import nn


def _unit(
    inputs: int,
    outputs: int,
    kernel: int = 3,
    stride: int = 1,
    activation: type = nn.SiLU,
    groups: int = 1,
) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), activation())


class Inverted(nn.Module):
    def __init__(
        self, inputs: int, kernel: int, wide: int, outputs: int, stride: int, gated: int, hard: int
    ):
        super().__init__()
        activation, narrow = nn.Hardswish if hard else nn.ReLU, (wide + 31) // 32 * 8
        self.expand = _unit(inputs, wide, 1, 1, activation) if wide > inputs else nn.Identity()
        self.filter, self.project = (
            _unit(wide, wide, kernel, stride, activation, wide),
            _unit(wide, outputs, 1, 1, nn.Identity),
        )
        squeeze = nn.AdaptiveAvgPool2d(1), nn.Conv2d(wide, narrow, 1), nn.ReLU()
        self.gate = (
            nn.Sequential(*squeeze, nn.Conv2d(narrow, wide, 1), nn.Hardsigmoid()) if gated else None
        )
        self.adds = (stride, inputs) == (1, outputs)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.filter(self.expand(x))
        y = self.project(y * self.gate(y) if self.gate else y)
        return x + y if self.adds else y


def _mobilenet() -> nn.Module:
    """The large one of "Searching for MobileNetV3"."""
    # fmt: off
    blocks = [
        (3, 16, 16, 1, 0, 0), (3, 64, 24, 2, 0, 0), (3, 72, 24, 1, 0, 0), (5, 72, 40, 2, 1, 0),
        (5, 120, 40, 1, 1, 0), (5, 120, 40, 1, 1, 0), (3, 240, 80, 2, 0, 1), (3, 200, 80, 1, 0, 1),
        (3, 184, 80, 1, 0, 1), (3, 184, 80, 1, 0, 1), (3, 480, 112, 1, 1, 1),
        (3, 672, 112, 1, 1, 1), (5, 672, 160, 2, 1, 1), *[(5, 960, 160, 1, 1, 1)] * 2,
    ]
    # fmt: on
    widths = [16, *(block[2] for block in blocks)]
    return nn.Sequential(
        _unit(3, 16, 3, 2, nn.Hardswish),
        *(Inverted(inputs, *block) for inputs, block in zip(widths, blocks, strict=False)),
        *(_unit(160, 960, 1, 1, nn.Hardswish), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
        *(nn.Linear(960, 1280), nn.Hardswish(), nn.Linear(1280, 1000)),
    )


class UNet(nn.Module):
    def __init__(self, inputs: int = 3, width: int = 32, depth: int = 3):
        super().__init__()

        def twice(inputs: int) -> nn.Module:
            return nn.Sequential(
                _unit(inputs, width, activation=nn.ReLU), _unit(width, width, activation=nn.ReLU)
            )

        self.first, self.inner = twice(inputs), None
        if depth:
            below, up = (
                UNet(width, 2 * width, depth - 1),
                nn.ConvTranspose2d(2 * width, width, 2, 2),
            )
            self.inner, self.last = nn.Sequential(nn.MaxPool2d(2), below, up), twice(2 * width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.first(x)
        return x if self.inner is None else self.last(torch.cat([x, self.inner(x)], 1))


class Yolo(nn.Module):
    """A small trunk, pyramid pooling, a neck of two levels, and heads that decode their boxes."""

    def __init__(self) -> None:
        super().__init__()
        self.fine = nn.Sequential(
            _unit(3, 16, 3, 2), _unit(16, 32, 3, 2), _unit(32, 64, 3, 2), _unit(64, 64)
        )
        self.coarse, self.pooled = _unit(64, 128, 3, 2), _unit(384, 128, 1)
        self.split, self.half_unit, self.joined = _unit(192, 64, 1), _unit(32, 32), _unit(96, 64, 1)
        self.heads = nn.ModuleList(
            nn.Sequential(_unit(width, 64), nn.Conv2d(64, 3 * 85, 1)) for width in (64, 128)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        fine = self.fine(x)
        pools = [self.coarse(fine)]
        for _ in range(2):
            pools.append(nn.functional.max_pool2d(pools[-1], 5, 1, 2))
        coarse = self.pooled(torch.cat(pools, 1))
        a, b = self.split(
            torch.cat([nn.functional.interpolate(coarse, scale_factor=2), fine], 1)
        ).chunk(2, 1)
        fine, rows = self.joined(torch.cat([a, b, b + self.half_unit(b)], 1)), []
        for head, features, stride in zip(self.heads, (fine, coarse), (8, 16), strict=True):
            batch, _, height, width = features.shape
            y = head(features).view(batch, 3, 85, height, width).permute(0, 1, 3, 4, 2).sigmoid()
            grid = torch.stack(
                torch.meshgrid(torch.arange(width), torch.arange(height), indexing="xy"), 2
            )
            centres, sizes, scores = y.split([2, 2, 81], 4)
            y = torch.cat(
                [(centres * 2 - 0.5 + grid) * stride, (sizes * 2) ** 2 * stride, scores], 4
            )
            rows.append(y.reshape(batch, -1, 85))
        return torch.cat(rows, 1)


class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.tags = nn.Embedding(5000, 256), nn.Linear(512, 50)
        self.lstm = nn.LSTM(256, 256, 2, batch_first=True, bidirectional=True)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.tags(self.lstm(self.words(tokens))[0])


class FirstOutput(nn.Module):
    def __init__(self, model: nn.Module):
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x)[0]


def _bert() -> nn.Module:
    sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}  # MiniLM's
    return FirstOutput(transformers.BertModel(transformers.BertConfig(**sizes), False))


def _gpt() -> nn.Module:
    config = transformers.GPT2Config(
        vocab_size=5000,
        n_embd=384,
        n_layer=4,
        n_head=6,
        use_cache=False,
        bos_token_id=0,
        eos_token_id=0,
    )
    return FirstOutput(transformers.GPT2LMHeadModel(config))


def _classifier(kind: str, **settings: object) -> Callable[[], nn.Module]:
    config = transformers.AutoConfig.for_model(kind, num_labels=1000, **settings)
    return lambda: FirstOutput(transformers.AutoModelForImageClassification.from_config(config))


_RESNET_18 = {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}
_B0 = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280, "image_size": 224}
_TINY = {"hidden_size": 192, "intermediate_size": 768, "num_attention_heads": 3}


#: Each model, and the shape of one input. Those of one axis are tokens.
MODELS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "resnet18": (_classifier("resnet", **_RESNET_18), (3, 224, 224)),
    "mobilenet-v3": (_mobilenet, (3, 224, 224)),
    "efficientnet-b0": (_classifier("efficientnet", **_B0), (3, 224, 224)),
    "convnext-tiny": (_classifier("convnext", layer_scale_init_value=0.1), (3, 224, 224)),
    "vit-tiny": (_classifier("vit", **_TINY), (3, 224, 224)),
    "bert": (_bert, (128,)),
    "gpt": (_gpt, (128,)),
    "unet": (UNet, (3, 128, 128)),
    "yolo": (Yolo, (3, 320, 320)),
    "lstm": (Tagger, (64,)),
}


def example_for(name: str, batch: int) -> torch.Tensor:
    shape = MODELS[name][1]
    return torch.randn(batch, *shape) if shape[1:] else torch.randint(1, 5000, (batch, *shape))


def exported(name: str, path: str, dynamo: bool, opset: int = 18) -> nn.Module:
    """Write the model, with a free batch, and a free length for tokens. Returns the model."""
    torch.manual_seed(0)
    model, x = MODELS[name][0](), example_for(name, 2)
    for norm in (each for each in model.modules() if isinstance(each, nn.BatchNorm2d)):
        norm.momentum = 1  # with the first statistics, values would die out
        nn.init.uniform_(norm.weight, 0.5, 1.5)
    with torch.no_grad():
        model(x)
    # The newer exporter cannot leave an LSTM's length free.
    free = {0: "batch"} if x.ndim > 2 or (dynamo and name == "lstm") else {0: "batch", 1: "length"}
    sizes = (
        {"dynamic_shapes": [free], "verbose": False} if dynamo else {"dynamic_axes": {"x": free}}
    )
    torch.onnx.export(
        model.eval(), (x,), path, input_names=["x"], opset_version=opset, dynamo=dynamo, **sizes
    )
    return model
