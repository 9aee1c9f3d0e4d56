"""The Python that runs round a net's layers: pycaffe's callbacks, hooks and `debug_info`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from dragonlite.base.lazy import resolved
from dragonlite.caffe.engine.blob import Blob
from dragonlite.caffe.engine.layer import NetLayer
from dragonlite.caffe.engine.parameters import Parameter
from dragonlite.runtime.operations import Operation

if TYPE_CHECKING:
    from dragonlite.caffe.engine.hooked import LayerHooks
    from dragonlite.nn.hooked import Hooks

MOMENTS = ("before_forward", "after_forward", "before_backward", "after_backward")


def _imported(name: str) -> Any:
    """The "module:member" `name` of this package, imported late since few processes need it."""
    return resolved(f"{__package__}.{name}")


def around_net(
    direction: str, hooks: Hooks, inputs: Sequence[Blob], outputs: Sequence[Blob]
) -> AbstractContextManager[None]:
    """Fires the hooks of the net itself, round a "forward" or a "backward" pass."""
    return (
        _imported(f"hooked:around_{direction}")(hooks, inputs, outputs) if hooks else nullcontext()
    )


class Observers:
    def __init__(self, layers: Sequence[NetLayer]):
        self._layers = layers
        self._numbers: dict[Operation, int] = {x: number for number, x in enumerate(layers)}
        #: pycaffe's callbacks, by moment. Each is called with a layer's number.
        self.callbacks: dict[str, list[Callable[[int], object]]] = {x: [] for x in MOMENTS}
        #: Whether to log the mean magnitude of every blob.
        self.debug_info = False
        self.hooks: dict[Operation, LayerHooks] = {}

    def take_up_hooks(self) -> None:
        self.hooks = {x: _imported("hooked:LayerHooks")(x) for x in self._layers if x.public._hooks}

    @property
    def everywhere(self) -> bool:
        """Whether every layer is observed, which is *layer mode*."""
        return self.debug_info or any(self.callbacks.values())

    def cuts(self) -> set[Operation]:
        """The layers before which to cut, so that each one that is observed runs alone."""
        if self.everywhere:
            return set(self._layers)
        starts = (self._numbers[layer] for layer in self.hooks)
        return {layer for start in starts for layer in self._layers[start : start + 2]}

    @contextmanager
    def around_forward(self, layer: Operation) -> Iterator[None]:
        number, hooks = self._numbers[layer], self.hooks.get(layer)
        self._call("before_forward", number)
        with hooks.around_forward() if hooks else nullcontext():
            yield
        if self.debug_info:
            _imported("debug:log_forward")(self._layers[number])
        self._call("after_forward", number)

    @contextmanager
    def around_backward(self, layer: Operation) -> Iterator[None]:
        """Fire a layer's backward hooks, and its callbacks even if it needs no backward pass."""
        number, hooks = self._numbers[layer], self.hooks.get(layer)
        self._call("before_backward", number)
        with hooks.around_backward() if hooks and layer.needs_backward else nullcontext():
            yield
        if self.debug_info and layer.needs_backward:
            _imported("debug:log_backward")(self._layers[number])
        self._call("after_backward", number)

    def log_norms(self, parameters: Sequence[Parameter]) -> None:
        _imported("debug:log_norms")(parameters)

    def _call(self, moment: str, number: int) -> None:
        for callback in self.callbacks[moment]:
            callback(number)
