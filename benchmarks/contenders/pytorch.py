"""PyTorch with its fused SGD, on a module for each layer of the prototxt."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn
from workloads import LEARNING_RATE, MOMENTUM, WEIGHT_DECAY, Blobs, Step, Workload, initial_weights

from dragonlite.proto import Message


def _convolution(layer: Message, x: Tensor) -> nn.Module:
    p = layer.convolution_param
    kind = nn.Conv2d if layer.type == "Convolution" else nn.ConvTranspose2d
    (kernel,), (stride,), (pad,) = p.kernel_size, p.stride or [1], p.pad or [0]
    options = {"dilation": (p.dilation or [1])[0], "groups": p.group, "bias": p.bias_term}
    return kind(x.shape[1], p.num_output, kernel, stride, pad, **options)


def _pooling(layer: Message, x: Tensor) -> nn.Module:
    p = layer.pooling_param
    if p.global_pooling:
        return nn.AdaptiveAvgPool2d(1)
    kind = nn.MaxPool2d if p.pool == p.MAX else nn.AvgPool2d
    return kind(p.kernel_size, p.stride, p.pad, ceil_mode=True)


def _inner_product(layer: Message, x: Tensor) -> nn.Module:
    p = layer.inner_product_param
    linear = nn.Linear(x.shape[p.axis :].numel(), p.num_output)
    return linear if x.ndim == p.axis + 1 else nn.Sequential(nn.Flatten(p.axis), linear)


class _Call(nn.Module):
    def __init__(self, function: Callable[..., Tensor]):
        super().__init__()
        self.forward = function


class _Lstm(nn.LSTM):
    def forward(self, x: Tensor, cont: Tensor) -> Tensor:
        return super().forward(x)[0]


def _loss(scores: Tensor, labels: Tensor) -> Tensor:
    return nn.functional.cross_entropy(scores.flatten(0, -2), labels.flatten())


#: By layer type: makes the module from the layer and a sample of its first bottom.
MODULES: dict[str, Callable[[Message, Tensor], nn.Module]] = {
    "Convolution": _convolution,
    "Deconvolution": _convolution,
    "Pooling": _pooling,
    "InnerProduct": _inner_product,
    "BatchNorm": lambda layer, x: nn.BatchNorm2d(x.shape[1]),
    "Scale": lambda layer, x: nn.Identity(),  # it is part of PyTorch's BatchNorm
    "LRN": lambda layer, x: nn.LocalResponseNorm(layer.lrn_param.local_size, layer.lrn_param.alpha),
    "ReLU": lambda layer, x: nn.ReLU(inplace=layer.top[0] == layer.bottom[0]),
    "PReLU": lambda layer, x: nn.PReLU(x.shape[1]),
    "Eltwise": lambda layer, x: _Call(torch.add),
    "Concat": lambda layer, x: _Call(lambda *parts: torch.cat(parts, 1)),
    "LSTM": lambda layer, x: _Lstm(x.shape[2], layer.recurrent_param.num_output),
    "Softmax": lambda layer, x: nn.Softmax(dim=1),
    "SoftmaxWithLoss": lambda layer, x: _Call(_loss),
}


def _load(name: str, module: nn.Module) -> None:
    def blobs(layer: str, tensors: Iterable[Tensor]) -> None:
        for index, x in enumerate(tensors):
            x.data = torch.from_numpy(initial_weights(layer, index, tuple(x.shape)))

    if isinstance(module, nn.BatchNorm2d):
        blobs(name, [module.running_mean, module.running_var])
        blobs(f"{name}/scale", module.parameters())
    elif isinstance(module, nn.LSTM):
        blobs(name, weights := [module.weight_ih_l0, module.bias_ih_l0, module.weight_hh_l0])
        for x in weights:  # Caffe's gates are i, f, o, g, with one bias
            x.data = x.unflatten(0, (4, -1))[[0, 1, 3, 2]].flatten(0, 1)
        module.bias_hh_l0.requires_grad_(False).zero_()
    else:
        blobs(name, module.parameters())


class Net:
    def __init__(self, workload: Workload, channels_last: bool):
        self._layout = torch.channels_last if channels_last else torch.contiguous_format
        self._layers: list[tuple[nn.Module, list[str], str]] = []
        self._outputs: set[str] = set()
        self.parameters: list[nn.Parameter] = []
        blobs = self._tensors(workload.batches(1)[0])
        for layer in workload.layers():
            if layer.type != "Input":
                self._add(layer, blobs, workload.trains)

    def __call__(self, batch: Blobs) -> dict[str, Tensor]:
        return self.forward(self._tensors(batch))

    def forward(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        blobs = dict(inputs)
        for module, bottoms, top in self._layers:
            blobs[top] = module(*[blobs[name] for name in bottoms])
        return {name: blobs[name] for name in self._outputs}

    def move(self, device: str, batch: Blobs) -> dict[str, Tensor]:
        """Put the net on `device`, and return `batch` there, as `forward` takes it."""
        for module, _, _ in self._layers:
            module.to(device)
        return {name: x.to(device) for name, x in self._tensors(batch).items()}

    def _add(self, layer: Message, blobs: dict[str, Tensor], trains: bool) -> None:
        bottoms, (top,) = list(layer.bottom), layer.top
        module = MODULES[layer.type](layer, blobs[bottoms[0]]).train(trains)
        with torch.no_grad():
            _load(layer.name, module)
            for parameter in module.parameters():
                parameter.data = self._laid_out(parameter.data)
                self.parameters.append(parameter)
            blobs[top] = module(*[blobs[name] for name in bottoms])
        self._layers.append((module, bottoms, top))
        self._outputs = self._outputs.difference(bottoms) | {top}

    def _tensors(self, batch: Blobs) -> dict[str, Tensor]:
        tensors = {name: torch.from_numpy(values) for name, values in batch.items()}
        return {
            name: x.long() if name == "label" else self._laid_out(x) for name, x in tensors.items()
        }

    def _laid_out(self, x: Tensor) -> Tensor:
        # Unlike `contiguous`, `to` also sets the strides of a tensor with one channel.
        return x.to(memory_format=self._layout) if x.ndim == 4 else x


def build(workload: Workload, channels_last: bool, compiled: bool = False) -> Step:
    net = Net(workload, channels_last)
    if compiled:
        net.forward = torch.compile(net.forward)
    sgd = torch.optim.SGD(
        net.parameters, LEARNING_RATE, MOMENTUM, weight_decay=WEIGHT_DECAY, fused=True
    )

    autocast = torch.autocast("cpu", torch.bfloat16, enabled=workload.precision == "bfloat16")

    def train(batch: Blobs) -> Blobs:
        sgd.zero_grad()
        with autocast:
            loss = net(batch)["loss"]
        torch.autograd.backward(loss)
        sgd.step()
        return {"loss": loss.detach().numpy()}

    def infer(batch: Blobs) -> Blobs:
        with torch.inference_mode(), autocast:
            return {name: x.float().numpy() for name, x in net(batch).items()}

    return train if workload.trains else infer
