"""`run_operator`: one operator on NumPy arrays, with no graph for the user to build."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from dragonlite.errors import DTypeError
from dragonlite.graph.deferred import mapped, tensors_in
from dragonlite.graph.op import is_tensor
from dragonlite.graph.tensor import Tensor
from dragonlite.runtime.function import function


def run_operator(operator: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    """`operator(*arguments, **options)`, with NumPy arrays in place of tensors, in and out.

    Each call compiles, so a loop wants `function` instead.
    """
    if not callable(operator):
        raise DTypeError(
            f"run_operator takes an operator first, not {type(operator).__name__}",
            fix="write run_operator(dragonlite.ops.relu, array)",
        )
    arguments, options = mapped(
        (arguments, options), lambda x: Tensor.of(x) if isinstance(x, np.ndarray) else x
    )
    results = operator(*arguments, **options)
    values = iter(function([], tensors_in(results))())
    return mapped(results, lambda y: next(values) if is_tensor(y) else y)
