"""Walking a model, and counting what it holds."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from dragonlite.base.files import StrPath, atomic_write
from dragonlite.errors import caution
from dragonlite.graph.tensor import Tensor
from dragonlite.nn.model import Model, descendants, is_learning, state_of, training_of, unfilled_of
from dragonlite.train.passes import require_model


def recursive_visit(net: Model, callback: Callable[..., Any], **kwargs: Any) -> None:
    """Call `callback(part, **kwargs)` on the model and all inside it: parents first, each once."""
    require_model(net)
    for _, part in descendants(net):
        callback(part, **kwargs)


def total_param_num(net: Model) -> int:
    """The elements of all state, running statistics included. Shared weights count once."""
    require_model(net)
    _warn_of_unfilled(net)
    return sum(math.prod(_shape(x)) for x in state_of(net).values() if x.storage)


def model_size(net: Model) -> int:
    """Print and return the number of elements that training changes."""
    require_model(net)
    _warn_of_unfilled(net)
    training = training_of(net).items()
    count = sum(math.prod(_shape(x)) for x, said in training if x.storage and is_learning(x, said))
    print(f"Network has  {count // 1000} K params")
    return count


def net_info(net: Model, save_path: StrPath | None = None) -> str:
    """A listing of the state and of the parts, which is also written to `save_path` if given."""
    lines = [f"Total Param Number: {total_param_num(net)}", "Params:"]
    shapes = {name: _shape(x) for name, x in state_of(net).items() if x.storage}
    lines += [f"\t{name}: {shape}, {math.prod(shape)}" for name, shape in shapes.items()]
    text = "\n".join([*lines, str(net)])
    if save_path is not None:
        with atomic_write(save_path) as file:
            file.write(text.encode(errors="backslashreplace"))
    return text


def _warn_of_unfilled(net: Model) -> None:
    if unfilled := unfilled_of(net):
        caution(f"not counted, for want of a value: {', '.join(unfilled)}")


def _shape(x: Tensor) -> tuple[int, ...]:
    assert x.storage is not None
    return x.storage.shape
