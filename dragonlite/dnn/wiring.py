"""A net's layers as OpenCV names and joins them, before any input has a size."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from dragonlite.caffe.formats.definition import NetDefinition
from dragonlite.caffe.formats.splits import with_splits
from dragonlite.errors import NetError, UnknownNameError


class Wiring:
    """A net's layers, rewired so that none works in place and each result can be asked for."""

    def __init__(self, definition: NetDefinition):
        with_splits(definition)  # raises on a bottom that nothing makes
        self._definition = definition
        self._all = [spec.copy() for spec in definition.layers]
        latest: dict[str, str] = {}
        for number, proto in enumerate(spec.proto for spec in self._all):
            read = list(proto.bottom)
            proto.bottom[:] = [latest[name] for name in read]
            for index, name in enumerate(list(proto.top)):
                latest[name] = f"{name}@{number}" if name in read else name
                proto.top[index] = latest[name]
        #: Every layer but the inputs.
        self.layers = [spec for spec in self._all if spec.proto.type != "Input"]
        #: The shape of each input, which is () if the prototxt gives none.
        self.declared: dict[str, tuple[int, ...]] = {}
        for proto in (spec.proto for spec in self._all if spec.proto.type == "Input"):
            shapes = [tuple(shape.dim) for shape in proto.input_param.shape] or [()]
            for index, name in enumerate(proto.top):
                self.declared[name] = shapes[min(index, len(shapes) - 1)]
        self.inputs = list(self.declared)

    def names(self) -> list[str]:
        """OpenCV's name for each layer.

        A repeated name gets _1, _2 and so on. A Convolution takes its top's name, if that is free.
        """
        seen: Counter[str] = Counter()
        names = []
        for name in (spec.proto.name for spec in self.layers):
            names.append(f"{name}_{seen[name]}" if seen[name] else name)
            seen[name] += 1
        for index, proto in enumerate(spec.proto for spec in self.layers):
            if proto.type == "Convolution" and len(proto.top) == 1:
                (top,) = proto.top
                if top not in names and "@" not in top:
                    names[index] = top
        return names

    def ends(self) -> list[int]:
        """The indices of the layers whose tops no other layer reads."""
        read = {name for spec in self.layers for name in spec.proto.bottom}
        return [index for index, spec in enumerate(self.layers) if read.isdisjoint(spec.proto.top)]

    def input_named(self, name: str) -> str:
        """`name`, checked to be an input's; or the first input's name if it is empty."""
        if not self.inputs:
            fix = "read a deploy prototxt, which has an Input layer"
            raise NetError("the net has no inputs", fix=fix)
        if name and name not in self.inputs:
            fix = f"its inputs are {', '.join(map(repr, self.inputs))}"
            raise UnknownNameError(f"the net has no input named {name!r}", fix=fix)
        return name or self.inputs[0]

    def sized(self, shapes: Mapping[str, tuple[int, ...]]) -> NetDefinition:
        """The net, with these shapes for the inputs that they name."""
        layers = [spec.copy() if spec.proto.type == "Input" else spec for spec in self._all]
        for proto in (spec.proto for spec in layers if spec.proto.type == "Input"):
            proto.ClearField("input_param")
            for name in proto.top:
                proto.input_param.shape.add(dim=shapes.get(name, self.declared[name] or (0,)))
        return self._definition._replace(layers=layers)
