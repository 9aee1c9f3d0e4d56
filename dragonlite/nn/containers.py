"""Lists and dicts of layers. In a `state_dict`, each layer goes by its index or its key."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from dragonlite.base.attributes import CheckedSettings
from dragonlite.errors import DTypeError
from dragonlite.graph.scopes import current_origin
from dragonlite.nn.model import Model

Part: TypeAlias = Callable[..., Any]


def _checked(owner: Model, place: object, layer: Part) -> Part:
    if isinstance(layer, type) or not callable(layer):
        raise DTypeError(
            f"step {place} of a {type(owner).__name__} is {layer!r}, not a model or a function",
            origin=current_origin(),
            fix="write Sequential(Dense(4, 8), ops.relu, ...)",
        )
    return layer


class _Container(CheckedSettings, Model):
    layers: Any

    def __len__(self) -> int:
        return len(self.layers)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        yield from self.layers

    def __getitem__(self, place: Any) -> Any:
        return self.layers[place]

    def __setitem__(self, place: Any, layer: Part) -> None:
        self.layers[place] = _checked(self, place, layer)

    def _key_of(self, child: str) -> str:
        return super()._key_of(child.removeprefix("layers/"))


class ModelList(_Container):
    """Layers for a model's `build` to call as it likes. A slice is a plain list."""

    def __init__(self, layers: Iterable[Part] = ()):
        self.layers = []
        self.extend(layers)

    def append(self, layer: Part) -> None:
        self.layers.append(_checked(self, len(self), layer))

    def extend(self, layers: Iterable[Part]) -> None:
        for layer in layers:
            self.append(layer)


class Sequential(ModelList):
    """Calls models and plain functions in turn, each on the result of the one before."""

    def __init__(self, *layers: Part):
        super().__init__(layers)

    def __getitem__(self, place: Any) -> Any:
        return Sequential(*self.layers[place]) if isinstance(place, slice) else self.layers[place]

    def build(self, x: Any) -> Any:
        for layer in self.layers:
            x = layer(x)
        return x


class ModelDict(_Container):
    """Layers by name, for a model's `build` to call as it likes."""

    def __init__(self, layers: Mapping[str, Part] | None = None, **named: Part):
        self.layers = {
            key: _checked(self, repr(key), layer)
            for key, layer in dict(layers or {}, **named).items()
        }

    def keys(self) -> list[str]:
        return list(self.layers)

    def values(self) -> list[Part]:
        return list(self.layers.values())

    def items(self) -> list[tuple[str, Part]]:
        return list(self.layers.items())
