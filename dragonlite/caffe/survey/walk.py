"""The shapes, parameters and arithmetic of each layer. It fills no weight and compiles nothing."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from dragonlite.caffe.engine.blob import Blob
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.declarations import Declarations
from dragonlite.caffe.engine.naming import Naming
from dragonlite.caffe.engine.parameters import ParameterTable
from dragonlite.caffe.engine.python_layer import LayerMethods
from dragonlite.caffe.engine.registry import declared_type, find_type, type_of
from dragonlite.caffe.engine.tables import BlobVec
from dragonlite.caffe.formats.layer_spec import LayerSpec
from dragonlite.caffe.survey.absent import assumed_shapes
from dragonlite.core.dtypes import FLOAT32, UINT32
from dragonlite.core.sizes import Dim, constant_shape
from dragonlite.core.storage import Storage
from dragonlite.errors import Error, FileError, blaming
from dragonlite.graph.scopes import Mode, mode_scope, origin_scope
from dragonlite.graph.seeds import drawing_from
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.walk import ancestors
from dragonlite.proto import Message, caffe_pb2

Shape = tuple[int, ...]


@dataclass(eq=False)
class Facts:
    """What is known of one layer without running it: its shapes and its arithmetic."""

    spec: LayerSpec
    #: The shape of each top; None where it is not known.
    tops: list[Shape | None]
    parameters: list[Shape] = field(default_factory=list)
    flops: int = 0
    #: Whether the layer's data is absent, so that the tops' shapes are a guess.
    assumed: bool = False
    #: The error that left the tops unknown. None if the cause is only an unknown bottom.
    problem: Error | None = None

    @property
    def in_place(self) -> bool:
        proto = self.spec.proto
        return len(proto.top) == 1 and list(proto.bottom) == list(proto.top)


class _DryContext(LayerContext):
    """A context whose weights are only shapes, and which leaves the user's random state alone."""

    def __init__(self, facts: Facts, phase: int):
        super().__init__(facts.spec, phase, Declarations(ParameterTable(Naming())), {})
        self._facts = facts

    def add_blob(
        self,
        shape: Sequence[Dim],
        filler: Message | None = None,
        *,
        value: ArrayLike = 0,
        gradient: bool = True,
    ) -> Tensor:
        self._facts.parameters.append(constant_shape(tuple(shape)))
        return Tensor.leaf(tuple(shape), FLOAT32)

    def update(self, blob: Tensor, value: Tensor) -> None:
        self.updates[blob] = value

    def random_stream(self) -> Tensor:
        return Tensor.leaf((2,), UINT32, _spare_stream())


def _spare_stream() -> Storage:
    return Storage.of(np.zeros(2, np.uint32))


def runs_user_code(spec: LayerSpec) -> bool:
    """Whether building this layer would import a module of the user's."""
    kind = find_type(spec.proto.type, spec.proto.fork)
    return kind is not None and kind.user_code


def survey(
    layers: Sequence[LayerSpec], phase: int, given: Mapping[str, Shape], python: bool = False
) -> list[Facts]:
    """The facts of each layer. Python layers are set up only if `python`.

    `given` has shapes for the tops of data and host layers, which then need not be built.
    """
    known: dict[str, Shape | None] = {}
    found = []
    for spec in layers:
        proto = spec.proto
        facts = Facts(spec, [None] * len(proto.top))
        bottoms = [shape for name in proto.bottom if (shape := known.get(name)) is not None]
        try:
            with blaming(spec.origin), drawing_from(_spare_stream()):
                kind = declared_type(spec).kind
                if kind != "graph" and all(name in given for name in proto.top):
                    facts.tops = [given[name] for name in proto.top]
                elif len(bottoms) == len(proto.bottom) and (python or not runs_user_code(spec)):
                    own = proto.phase if proto.HasField("phase") else phase
                    shapes = _tops(facts, own, bottoms, {} if kind == "graph" else given)
                    facts.tops = list(shapes[: len(proto.top)])
        except Error as error:
            facts.problem = error
        known.update(zip(proto.top, facts.tops, strict=True))
        found.append(facts)
    return found


def _tops(
    facts: Facts, phase: int, bottoms: Sequence[Shape], given: Mapping[str, Shape]
) -> list[Shape]:
    proto, kind, context = facts.spec.proto, type_of(facts.spec), _DryContext(facts, phase)
    bottoms = kind.first_shapes(bottoms)
    shapes: list[Shape]
    if kind.kind == "graph":
        with origin_scope(facts.spec.origin), mode_scope(Mode(caffe_pb2.Phase.Name(phase))):
            built = kind.build(context, *(Tensor.leaf(shape, FLOAT32) for shape in bottoms))
        tops = [built] if isinstance(built, Tensor) else list(built)
        facts.flops = sum(constant_shape(tuple(x.flops for x in ancestors(tops))))
        return [constant_shape(top.shape) for top in tops]
    if kind.kind == "input":
        shapes = kind.build(context)
    elif kind.kind == "operator":
        shapes = kind.build(context).initial_shapes(*bottoms)[: len(proto.top)]
    elif kind.kind == "host":
        shapes = _host_tops(facts, kind.build(context), bottoms)
    else:
        try:
            with closing(kind.build(context)) as source:
                shapes = source.shapes
        except FileError:
            facts.assumed = proto.top[0] not in given
            shapes = assumed_shapes(proto, kind, given.get(proto.top[0]))
    return [given.get(name, shape) for name, shape in zip(proto.top, shapes, strict=True)]


def _host_tops(facts: Facts, layer: LayerMethods, shapes: Sequence[Shape]) -> list[Shape]:
    proto = facts.spec.proto
    bottoms, tops = (BlobVec(map(Blob, names)) for names in (proto.bottom, proto.top))
    for blob, shape in zip(bottoms, shapes, strict=True):
        blob.reshape(*shape)
    layer.setup(bottoms, tops)
    layer.reshape(bottoms, tops)
    facts.parameters += [blob.shape for blob in getattr(layer, "blobs", ())]
    return [top.shape for top in tops]
