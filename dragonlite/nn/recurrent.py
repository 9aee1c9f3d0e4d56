"""RNN, LSTM and GRU over whole sequences, and their single cells."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

from numpy.typing import ArrayLike, DTypeLike

from dragonlite import ops
from dragonlite.core.arrays import as_array
from dragonlite.core.memory import Array
from dragonlite.core.sizes import Shape
from dragonlite.errors import ArgumentError, ShapeError, blaming
from dragonlite.graph.checks import graph_function, require_tensor
from dragonlite.graph.deferred import call_for_several
from dragonlite.graph.fillers import fill
from dragonlite.graph.primitives.views import narrow
from dragonlite.graph.scopes import current_origin
from dragonlite.graph.specialization import StandIn
from dragonlite.graph.tensor import Tensor
from dragonlite.nn.layer import StandardLayer
from dragonlite.nn.model import Entry
from dragonlite.ops.array import full
from dragonlite.ops.ctc import checked_lengths
from dragonlite.ops.recurrent import gates_of, lstm_step
from dragonlite.ops.scan import scan
from dragonlite.ops.settings import whole_number

_NONLINEARITIES = {"relu": ops.relu, "tanh": ops.tanh}


class _Packed(StandardLayer):
    """The base of recurrent layers and cells.

    It keeps all weights in one vector, as cuDNN does: every matrix, and then every bias.
    """

    _gates: ClassVar[int]
    _states: ClassVar[int] = 1

    def _declare(
        self, input_sizes: Sequence[int], hidden_size: int, name: str | None, dtype: DTypeLike
    ) -> None:
        """Declare and initialise the packed weights. `input_sizes` has one for each `layer_id`."""
        self.input_size = whole_number(input_sizes[0], "input_size", 1)
        self.hidden_size = whole_number(hidden_size, "hidden_size", 1)
        gates = self._gates
        self._shapes = {
            (kind, layer_id, param_id): (self.hidden_size, width)[: 2 if kind == "matrix" else 1]
            for kind in ("matrix", "bias")
            for layer_id, size in enumerate(map(int, input_sizes))
            for param_id, width in enumerate([size] * gates + [self.hidden_size] * gates)
        }
        *starts, total = itertools.accumulate(map(math.prod, self._shapes.values()), initial=0)
        self._starts = dict(zip(self._shapes, starts, strict=True))
        self.weights = self._variable("weights", (total,), name, dtype).Constant(0)
        self._redraw_matrices(lambda shape: fill("orthogonal", shape))

    def _view(self, layer_id: int, param_id: int, param_type: str) -> Array:
        key = param_type, layer_id, param_id
        if key not in self._shapes:
            _, last_layer, last_param = max(self._shapes)
            raise ArgumentError(
                f"there is no {param_type!r} {param_id} in layer {layer_id}",
                fix=f"use 'matrix' or 'bias', layer_id up to {last_layer} "
                f"and param_id up to {last_param}",
            )
        assert self.weights.storage is not None
        start, shape = self._starts[key], self._shapes[key]
        return self.weights.storage.view()[start : start + math.prod(shape)].reshape(shape)

    def get_param(self, layer_id: int, param_id: int, param_type: str) -> Array:
        """A copy of one gate's "matrix" or "bias". `layer_id` is layer * directions + direction.

        With G gates, a `param_id` below G is for the input, and the next G for the hidden state.
        """
        return self._view(layer_id, param_id, param_type).copy()

    def set_param(self, layer_id: int, param_id: int, param_type: str, param: ArrayLike) -> None:
        view = self._view(layer_id, param_id, param_type)
        what = f"{param_type} {param_id} of layer {layer_id}"
        array = as_array(param, view.dtype, what)
        if array.shape != view.shape:
            fix = "transpose it" if array.shape[::-1] == view.shape else None
            raise ShapeError(f"{what} has shape {view.shape}, not {array.shape}", fix=fix)
        view[...] = array

    def _redraw_matrices(self, draw: Callable[[tuple[int, ...]], Array]) -> None:
        for (kind, layer_id, param_id), shape in self._shapes.items():
            if kind == "matrix":
                self.set_param(layer_id, param_id, kind, draw(shape))

    def _blocks(self) -> Iterator[tuple[str, int, int, tuple[int, ...]]]:
        """Each matrix or bias of all gates together: PyTorch's name, `layer_id`, start, shape."""
        for (kind, layer_id, param_id), (rows, *columns) in self._shapes.items():
            if param_id % self._gates == 0:
                name = ("weight" if kind == "matrix" else "bias") + ("_hh" if param_id else "_ih")
                yield (
                    name,
                    layer_id,
                    self._starts[kind, layer_id, param_id],
                    (rows * self._gates, *columns),
                )

    def _entries(self) -> dict[str, Entry]:
        others = {key: x for key, x in super()._entries().items() if key != "weights"}
        blocks = sorted(self._blocks(), key=lambda block: block[1])
        return others | {
            name + self._suffix(layer_id): Entry(self.weights, (start, shape))
            for name, layer_id, start, shape in blocks
        }

    def _suffix(self, layer_id: int) -> str:
        return ""

    def _unpacked(self) -> list[list[Tensor]]:
        """For each `layer_id`: the input's and the state's matrix, and their biases.

        They are cut in order, so that their gradients are written side by side.
        """
        parts: dict[int, list[Tensor]] = {}
        for _, layer_id, start, shape in self._blocks():
            part = narrow(self.weights, 0, start, math.prod(shape)).reshape(shape)
            parts.setdefault(layer_id, []).append(part)
        return list(parts.values())

    def _stepper(self, x: Tensor, weights: Sequence[Tensor]) -> tuple[Tensor, Callable[..., Any]]:
        """The input's part of the gates' pre-activations, and the function for one step.

        That function takes one step of those pre-activations and the states, and gives the next
        states.
        """
        from_input, from_hidden, input_bias, hidden_bias = weights
        recurrent = from_hidden.T

        def step(sums: Tensor, hidden: Tensor, *others: Tensor) -> Sequence[Tensor]:
            return self._activate(hidden @ recurrent + sums, *others)

        return x @ from_input.T + (input_bias + hidden_bias), step

    def _activate(self, sums: Tensor, *others: Tensor) -> Sequence[Tensor]:
        raise NotImplementedError

    def _checked_input(self, x: Tensor, axes: Sequence[str]) -> Tensor:
        require_tensor(x, f"the input of {type(self).__name__}")
        width = x.shape[-1] if x.ndim else 0
        if x.ndim != len(axes) + 1 or (isinstance(width, int) and width != self.input_size):
            raise ShapeError(
                f"{type(self).__name__} takes shape ({', '.join(axes)}, {self.input_size}), "
                f"not {x.shape}",
                origin=current_origin(),
            )
        return self._fitted(x, (*x.shape[:-1], self.input_size))

    def _fitted(self, x: Tensor | None, shape: Shape) -> Tensor:
        """`x` in the weights' dtype, checked to have this shape; or zeros if `x` is None."""
        if x is None:
            return full(0, shape, self.weights.dtype)
        require_tensor(x, f"a state of {type(self).__name__}")
        x = x.astype(self.weights.dtype)
        with blaming(current_origin()):
            return x if x.shape == shape else StandIn(shape, True)(x)


class _RnnStep(_Packed):
    _gates = 1

    def _choose(self, nonlinearity: str) -> None:
        if nonlinearity not in _NONLINEARITIES:
            message = f"unknown nonlinearity {nonlinearity!r}"
            raise ArgumentError(message, origin=current_origin(), fix="use 'relu' or 'tanh'")
        self.nonlinearity = nonlinearity

    def _activate(self, sums: Tensor, *others: Tensor) -> Sequence[Tensor]:
        return [_NONLINEARITIES[self.nonlinearity](sums)]


class _LstmStep(_Packed):
    _gates, _states = 4, 2

    def _activate(self, sums: Tensor, *others: Tensor) -> Sequence[Tensor]:
        return lstm_step(sums, others[0], "ifgo")


class _GruStep(_Packed):
    _gates = 3

    def _stepper(self, x: Tensor, weights: Sequence[Tensor]) -> tuple[Tensor, Callable[..., Any]]:
        from_input, from_hidden, input_bias, hidden_bias = weights
        recurrent = from_hidden.T

        def step(sums: Tensor, hidden: Tensor) -> Sequence[Tensor]:
            new, old = gates_of(sums, "rzn"), gates_of(hidden @ recurrent + hidden_bias, "rzn")
            reset, keep = (ops.sigmoid(new[gate] + old[gate]) for gate in "rz")
            candidate = ops.tanh(new["n"] + reset * old["n"])
            return [candidate + keep * (hidden - candidate)]

        return x @ from_input.T + input_bias, step


class _Sequence(_Packed):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bidirectional: bool = False,
        dropout: float = 0,
        name: str | None = None,
        dtype: DTypeLike = "float32",
        batch_first: bool = False,
    ):
        if not 0 <= dropout < 1:
            message, fix = f"the dropout ratio is {dropout}", "make it at least 0 and below 1"
            raise ArgumentError(message, origin=current_origin(), fix=fix)
        self.num_layers, self.dropout = whole_number(num_layers, "num_layers", 1), dropout
        self.batch_first = batch_first
        self.num_directions = directions = 2 if bidirectional else 1
        sizes = [input_size, *[hidden_size * directions] * num_layers][:num_layers]
        self._declare([size for size in sizes for _ in range(directions)], hidden_size, name, dtype)

    def _suffix(self, layer_id: int) -> str:
        layer, backwards = divmod(layer_id, self.num_directions)
        return f"_l{layer}" + "_reverse" * backwards

    def build(
        self,
        x: Tensor,
        hx: Tensor | None = None,
        cx: Tensor | None = None,
        required_hidden: bool = True,
        required_cell: bool = False,
        lengths: Tensor | None = None,
    ) -> Any:
        """Run over whole sequences. Returns y, followed in a list by hy and cy if required.

        `x` is (steps, batch, input_size) and y (steps, batch, directions * hidden_size).
        States are (layers * directions, batch, hidden_size), and start as zeros if not given.
        `batch_first` swaps the first two axes of `x` and y. Beyond its one of `lengths`, a sequence
        keeps its states, and gives zeros.
        """
        if self._states == 1 and (cx is not None or required_cell):
            message = f"{type(self).__name__} has no cell state"
            raise ArgumentError(message, origin=current_origin(), fix="use an LSTM")
        if not (lengths is None or isinstance(lengths, Tensor)):
            lengths = Tensor.of(lengths)
        y, *final = call_for_several(
            1 + self._states, self._run, x, [hx, cx][: self._states], lengths
        )
        wanted = itertools.compress(final, [required_hidden, required_cell])
        return [y, *wanted] if required_hidden or required_cell else y

    def _run(
        self, x: Tensor, initial: Sequence[Tensor | None], lengths: Tensor | None
    ) -> list[Tensor]:
        x = self._checked_input(x, ("batch", "steps") if self.batch_first else ("steps", "batch"))
        x = x.swapaxes(0, 1) if self.batch_first else x
        live = None if lengths is None else live_steps(x, lengths)
        x = x if live is None else ops.where(live, x, 0)  # padding may hold anything
        weights, shape = self._unpacked(), (x.shape[1], self.hidden_size)
        stacks = [self._fitted(state, (len(weights), *shape)) for state in initial]
        final: list[list[Tensor]] = [[] for _ in initial]
        for layer in range(self.num_layers):
            x = ops.dropout(x, self.dropout) if layer and self.dropout else x
            outputs = []
            for direction in range(self.num_directions):
                layer_id = layer * self.num_directions + direction
                sums, step = self._stepper(x, weights[layer_id])
                states = [narrow(stack, 0, layer_id, 1).reshape(shape) for stack in stacks]
                if live is None:
                    scanned = scan(step, [sums], states, direction == 1)
                else:
                    scanned = scan(
                        functools.partial(while_live, step), [sums, live], states, direction == 1
                    )
                outputs.append(scanned.after_each_step(0))
                for index, finals in enumerate(final):
                    finals.append(scanned.final(index).reshape((1, *shape)))
            x = ops.concat(outputs, 2)
        x = x if live is None else ops.where(live, x, 0)
        return [x.swapaxes(0, 1) if self.batch_first else x, *map(ops.concat, final)]


@graph_function
def live_steps(x: Tensor, lengths: Tensor) -> Tensor:
    """A mask of shape (steps, batch, 1), true at the steps within each sequence's length."""
    steps, batch, _ = x.shape
    return (ops.arange(steps)[:, None] < checked_lengths(lengths, batch, steps, "length"))[
        ..., None
    ]


def while_live(
    step: Callable[..., Any], sums: Tensor, live: Tensor, *states: Tensor
) -> list[Tensor]:
    """One `step`, which leaves the states of sequences that have ended as they are."""
    return [ops.where(live, new, old) for new, old in zip(step(sums, *states), states, strict=True)]


class RNN(_RnnStep, _Sequence):
    """h = nonlinearity(W x + R h + biases). `dropout` acts between layers."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        nonlinearity: str = "relu",
        num_layers: int = 1,
        bidirectional: bool = False,
        dropout: float = 0,
        name: str | None = None,
        dtype: DTypeLike = "float32",
        batch_first: bool = False,
    ):
        self._choose(nonlinearity)
        super().__init__(
            input_size, hidden_size, num_layers, bidirectional, dropout, name, dtype, batch_first
        )


class LSTM(_LstmStep, _Sequence):
    """Its gates are in the order input, forget, candidate, output."""


class GRU(_GruStep, _Sequence):
    """Its gates are in the order reset, update, candidate."""


class _Cell(_Packed):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        name: str | None = None,
        dtype: DTypeLike = "float32",
    ):
        self._declare([input_size], hidden_size, name, dtype)

    def _step(self, x: Tensor, states: Sequence[Tensor | None]) -> Sequence[Tensor]:
        x = self._checked_input(x, ("batch",))
        sums, step = self._stepper(x, self._unpacked()[0])
        shape = (x.shape[0], self.hidden_size)
        return list(step(sums, *(self._fitted(state, shape) for state in states)))

    def build(self, x: Tensor, h: Tensor | None = None) -> Any:
        """The next hidden state, for `x` of shape (batch, input_size)."""
        return call_for_several(1, self._step, x, [h])[0]


class RNNCell(_RnnStep, _Cell):
    """One step of an `RNN`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        nonlinearity: str = "relu",
        name: str | None = None,
        dtype: DTypeLike = "float32",
    ):
        self._choose(nonlinearity)
        super().__init__(input_size, hidden_size, name, dtype)


class LSTMCell(_LstmStep, _Cell):
    """One step of an `LSTM`."""

    def build(self, x: Tensor, h: Tensor | None = None, c: Tensor | None = None) -> Any:
        """The next hidden state and the next cell state."""
        return tuple(call_for_several(2, self._step, x, [h, c]))


class GRUCell(_GruStep, _Cell):
    """One step of a `GRU`."""
