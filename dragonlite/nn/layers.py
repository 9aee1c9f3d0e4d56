"""Dense layers, embeddings, dropout and pooling."""

from __future__ import annotations

from dragonlite import ops
from dragonlite.graph.fillers import fill
from dragonlite.graph.primitives.window import Ints
from dragonlite.graph.tensor import Tensor
from dragonlite.nn.layer import StandardLayer
from dragonlite.ops.settings import number, whole_number


class Dense(StandardLayer):
    """A fully connected layer on `x` flattened from `axis` on. For sequences, `axis` is -1."""

    def __init__(
        self,
        input_size: int,
        output_size: int,
        bias: bool = True,
        axis: int = 1,
        name: str | None = None,
    ):
        self.axis = axis
        shape = (
            whole_number(output_size, "output_size", 1),
            whole_number(input_size, "input_size", 1),
        )
        self.weight = self._variable("weight", shape, name).GlorotUniform()
        self.bias = self._variable("bias", shape[:1], name).Constant(0) if bias else None

    def build(self, x: Tensor) -> Tensor:
        return ops.fully_connected(x, self.weight, self.bias, self.axis)


class Linear(Dense):
    """A `Dense` layer on the last axis, as in PyTorch."""

    def __init__(
        self, input_size: int, output_size: int, bias: bool = True, name: str | None = None
    ):
        super().__init__(input_size, output_size, bias, -1, name)


class Embedding(StandardLayer):
    """A row of `weight` for each index. The row `padding_index` starts at 0 and does not train."""

    def __init__(
        self, count: int, width: int, padding_index: int | None = None, name: str | None = None
    ):
        shape = whole_number(count, "count", 1), whole_number(width, "width", 1)
        self.padding_index, values = padding_index, fill("normal", shape)
        if padding_index is not None:
            values[int(number(padding_index, "padding_index", 0, count - 1))] = 0
        self.weight = self._variable("weight", shape, name).set_value(values)

    def build(self, indices: Tensor) -> Tensor:
        rows = ops.take(self.weight, indices)
        if self.padding_index is None:
            return rows
        return ops.where(
            ops.equal(indices, self.padding_index)[..., None], ops.stop_gradient(rows), rows
        )


class Dropout(StandardLayer):
    def __init__(self, ratio: float = 0.5):
        self.ratio = number(ratio, "the ratio", 0, 1)

    def build(self, x: Tensor) -> Tensor:
        return ops.dropout(x, self.ratio)


class _Pool(StandardLayer):
    """Pooling with PyTorch's defaults: the stride is the kernel, and sizes round down."""

    def __init__(
        self, kernel: Ints, stride: Ints | None = None, pad: Ints = 0, ceil_mode: bool = False
    ):
        self.kernel, self.stride = kernel, kernel if stride is None else stride
        self.pad, self.ceil_mode = pad, ceil_mode


class MaxPool(_Pool):
    def build(self, x: Tensor) -> Tensor:
        return ops.max_pool(x, self.kernel, self.stride, self.pad, self.ceil_mode)


class AvgPool(_Pool):
    def build(self, x: Tensor) -> Tensor:
        return ops.avg_pool(x, self.kernel, self.stride, self.pad, self.ceil_mode)
