"""Calls that are made again when what they depend on changes: the phase, a hook, a frozen layer.

The results are ordinary nodes. Each also knows its `Call`, which a function asks for the node's
present form before it compiles.
"""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, ParamSpec, TypeVar

from dragonlite.graph.deferred import copy_if_array, mapped, tensors_in, with_tensors
from dragonlite.graph.primitives.elementwise import Identity
from dragonlite.graph.scopes import Mode, current_mode, current_origin, mode_scope, origin_scope
from dragonlite.graph.tensor import Tensor

_P = ParamSpec("_P")
_T = TypeVar("_T")


class Call:
    """A recorded call of `build`, which is made again when `settings()` or the mode changes.

    `build` gives tensors, which may be nested in lists, tuples and dicts.
    """

    def __init__(self, build: Callable[[], Any], settings: Callable[[], Hashable] = tuple):
        self._build, self._settings = build, settings
        self._mode, self._scopes = current_mode(), contextvars.copy_context()
        self._first = settings(), self._mode
        self._remade: dict[tuple[Hashable, Mode], list[Tensor]] = {}

    def results(self) -> Any:
        """Make the call. Each result is marked, so that its `present_form` can replace it."""
        built = self._build()
        marked = [Identity()(y) for y in tensors_in(built)]
        for index, y in enumerate(marked):
            y.remake = functools.partial(self.present_form, index)
        return with_tensors(built, marked)

    def present_form(self, index: int, mode: Mode) -> Tensor | None:
        """The result at `index` as it would be built now in `mode`, or None if it is up to date."""
        # A function gives its precision to the nodes as they are, which keeps their random draws.
        key = self._settings(), self._mode.over(replace(mode, precision=None))
        if key == self._first:
            return None
        if key not in self._remade:
            self._remade = {old: ys for old, ys in self._remade.items() if old[0] == key[0]}
            self._remade[key] = self._scopes.copy().run(self._built_for, key[1])
        return self._remade[key][index]

    def _built_for(self, mode: Mode) -> list[Tensor]:
        with mode_scope(mode):
            return tensors_in(self._build())


def modal(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Decorate an operator that reads the mode, such as dropout.

    Its call is recorded, so that it is built again if a function is later made in another phase.
    """

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        if current_mode().phase == "TEST":  # a function's phase cannot override this one
            return function(*args, **kwargs)
        origin = current_origin()
        args, kwargs = mapped((args, kwargs), copy_if_array)

        def build() -> _T:
            with origin_scope(origin):
                return function(*args, **kwargs)

        results: _T = Call(build).results()
        return results

    return call
