"""Writes a prototxt, a layer at a time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence


def _fields(**values: object) -> str:
    return " ".join(f"{name}: {str(value).lower()}" for name, value in values.items())


class Layers:
    """Each method adds a layer, and returns its top. Layers are named conv1, conv2 and so on."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._counts: Counter[str] = Counter()
        self.inputs: dict[str, tuple[int, ...]] = {}

    def __str__(self) -> str:
        return "".join(f"layer {{ {line} }}\n" for line in self._lines)

    def add(self, kind: str, name: str, bottoms: Sequence[str], top: str, more: str = "") -> str:
        wires = "".join(f'bottom: "{bottom}" ' for bottom in bottoms)
        self._lines.append(f'name: "{name}" type: "{kind}" {wires}top: "{top}" {more}')
        return top

    def _new(self, kind: str, stem: str, bottoms: Sequence[str], more: str = "") -> str:
        name = self._name(stem)
        return self.add(kind, name, bottoms, name, more)

    def _name(self, stem: str) -> str:
        self._counts[stem] += 1
        return f"{stem}{self._counts[stem]}"

    def input(self, name: str, shape: tuple[int, ...]) -> str:
        self.inputs[name] = shape
        return self.add("Input", name, [], name, f"input_param {{ shape {{ dim: {[*shape]} }} }}")

    def conv(
        self, x: str, outputs: int, kernel: int, kind: str = "Convolution", **options: int
    ) -> str:
        fields = _fields(num_output=outputs, kernel_size=kernel, **options)
        return self._new(kind, "conv", [x], f"convolution_param {{ {fields} }}")

    def batch_norm(self, x: str) -> str:
        name = self._name("bn")
        self.add("BatchNorm", name, [x], name)
        return self.add("Scale", f"{name}/scale", [name], name, "scale_param { bias_term: true }")

    def relu(self, x: str, kind: str = "ReLU") -> str:
        return self.add(kind, self._name("relu"), [x], x)

    def lrn(self, x: str) -> str:
        return self._new("LRN", "norm", [x], "lrn_param { local_size: 5 alpha: 0.0001 }")

    def pool(self, x: str, mode: str, kernel: int, stride: int, pad: int = 0) -> str:
        fields = _fields(kernel_size=kernel, stride=stride, pad=pad)
        return self._new("Pooling", "pool", [x], f"pooling_param {{ pool: {mode} {fields} }}")

    def global_pool(self, x: str) -> str:
        return self._new("Pooling", "pool", [x], "pooling_param { pool: AVE global_pooling: true }")

    def sum(self, *terms: str) -> str:
        return self._new("Eltwise", "sum", terms)

    def concat(self, *parts: str) -> str:
        return self._new("Concat", "concat", parts)

    def softmax(self, x: str) -> str:
        return self._new("Softmax", "prob", [x])

    def dense(self, x: str, outputs: int, axis: int = 1) -> str:
        fields = _fields(num_output=outputs, axis=axis)
        return self._new("InnerProduct", "ip", [x], f"inner_product_param {{ {fields} }}")

    def lstm(self, x: str, cont: str, hidden: int) -> str:
        return self._new("LSTM", "lstm", [x, cont], f"recurrent_param {{ num_output: {hidden} }}")
