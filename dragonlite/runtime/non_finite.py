"""Finding the operator that first made a NaN or an infinity."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from dragonlite.core.dtypes import is_float
from dragonlite.errors import NonFiniteError
from dragonlite.graph.host import HostOp
from dragonlite.graph.op import PassThrough
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.walk import ancestors
from dragonlite.runtime.function_graph import Form


class _Flaw(NamedTuple):
    """Where the worst of a node's values comes from."""

    is_nan: bool
    source: Tensor
    #: The flaw in the inputs of `source`, if it made a NaN of an infinity.
    cause: _Flaw | None = None


def _worst(array: Any) -> bool | None:
    """True for a NaN, False for an infinity, and None if all is finite."""
    arrays = [x for x in (array if isinstance(array, tuple) else [array]) if is_float(x.dtype)]
    return (
        None
        if all(np.isfinite(x).all() for x in arrays)
        else any(np.isnan(x).any() for x in arrays)
    )


def _flaws(form: Form, root: Tensor) -> dict[Tensor, _Flaw]:
    """The flaw of each node up to `root` that has one, found by running the NumPy references."""
    values: dict[Tensor, Any] = {x: storage.read() for storage, x in form.sized.items()}
    nodes, sizes, flaws = ancestors([root], set(values)), form.sizes(), dict[Tensor, _Flaw]()
    if any(isinstance(x.op, HostOp) and x not in values for x in nodes):  # it must not run twice
        return {}
    last_user = {x: node for node in nodes for x in node.inputs}
    for node in nodes:
        read = () if node in values else node.inputs
        if node.op is None and node not in values:
            values[node] = node._held().read()
        elif node.op is not None and node not in values:
            result = node.op.with_sizes(sizes).reference(*(values[x] for x in read))
            values[node] = result if isinstance(result, tuple) else np.asarray(result, node.dtype)
        if (is_nan := _worst(values[node])) is not None:
            earlier = [
                flaws[x]
                for x in (read[:1] if isinstance(node.op, PassThrough) else read)
                if x in flaws
            ]
            same = next((flaw for flaw in earlier if flaw.is_nan >= is_nan), None)
            flaws[node] = same or _Flaw(is_nan, node, next(iter(earlier), None))
        for x in read:
            if last_user[x] is node:
                values.pop(x, None)
    return flaws


def _told(flaw: _Flaw) -> str:
    what, x = "a NaN" if flaw.is_nan else "an infinity", flaw.source
    if x.op is None:
        return f"{x.label} holds {what}"
    name = x.op.saved_name or type(x.op).__name__
    return f"{name} first made {what}" + (
        f", after {_told(flaw.cause)} at {flaw.cause.source.origin}" if flaw.cause else ""
    )


def explained(error: NonFiniteError, form: Form, root: Tensor) -> NonFiniteError:
    """`error`, which is about `root`, with the first cause and its line if those can be found."""
    with np.errstate(all="ignore"):
        flaw = _flaws(form, root).get(root)
    if flaw is None:
        return error
    fix = "clean the data, or load sound weights" if flaw.source.op is None else error.fix
    return NonFiniteError(
        f"{error.message}; {_told(flaw)}", origin=flaw.source.origin or error.origin, fix=fix
    )
