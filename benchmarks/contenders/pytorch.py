"""PyTorch in eager mode with its fused SGD, on a module for each layer of the prototxt."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn
from workloads import LEARNING_RATE, MOMENTUM, WEIGHT_DECAY, Blobs, Step, Workload, initial_weights

from dragonlite.proto import Message


def _convolution(layer: Message, x: Tensor) -> nn.Module:
    p = layer.convolution_param
    (kernel,), (stride,), (pad,) = p.kernel_size, p.stride or [1], p.pad or [0]
    return nn.Conv2d(x.shape[1], p.num_output, kernel, stride, pad, 1, p.group, p.bias_term)


def _pooling(layer: Message, x: Tensor) -> nn.Module:
    p = layer.pooling_param
    kind = nn.MaxPool2d if p.pool == p.MAX else nn.AvgPool2d
    return kind(p.kernel_size, p.stride, p.pad, ceil_mode=True)


def _inner_product(layer: Message, x: Tensor) -> nn.Module:
    linear = nn.Linear(x[0].numel(), layer.inner_product_param.num_output)
    return linear if x.ndim == 2 else nn.Sequential(nn.Flatten(), linear)


#: By layer type: makes the module from the layer and a sample of its first bottom.
MODULES: dict[str, Callable[[Message, Tensor], nn.Module]] = {
    "Convolution": _convolution,
    "Pooling": _pooling,
    "InnerProduct": _inner_product,
    "ReLU": lambda layer, x: nn.ReLU(inplace=layer.top[0] == layer.bottom[0]),
    "Softmax": lambda layer, x: nn.Softmax(dim=1),
    "SoftmaxWithLoss": lambda layer, x: nn.CrossEntropyLoss(),
}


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
        blobs = self._tensors(batch)
        for module, bottoms, top in self._layers:
            blobs[top] = module(*[blobs[name] for name in bottoms])
        return {name: blobs[name] for name in self._outputs}

    def _add(self, layer: Message, blobs: dict[str, Tensor], trains: bool) -> None:
        bottoms, (top,) = list(layer.bottom), layer.top
        module = MODULES[layer.type](layer, blobs[bottoms[0]]).train(trains)
        with torch.no_grad():
            for parameter in module.parameters():
                values = initial_weights(layer.name, tuple(parameter.shape))
                parameter.data = self._laid_out(torch.from_numpy(values))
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


def build(workload: Workload, channels_last: bool) -> Step:
    net = Net(workload, channels_last)
    sgd = torch.optim.SGD(
        net.parameters, LEARNING_RATE, MOMENTUM, weight_decay=WEIGHT_DECAY, fused=True
    )

    def train(batch: Blobs) -> Blobs:
        sgd.zero_grad()
        loss = net(batch)["loss"]
        torch.autograd.backward(loss)
        sgd.step()
        return {"loss": loss.detach().numpy()}

    def infer(batch: Blobs) -> Blobs:
        with torch.inference_mode():
            return {name: x.numpy() for name, x in net(batch).items()}

    return train if workload.trains else infer
