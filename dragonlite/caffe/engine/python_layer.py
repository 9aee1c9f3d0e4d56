"""`Layer`: what `net.layers` holds, and the base class of layers written in Python."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, Protocol, Self

from dragonlite.caffe.engine.blob import Blob
from dragonlite.caffe.engine.parameters import Parameter
from dragonlite.caffe.engine.registry import LayerType
from dragonlite.caffe.engine.tables import BlobVec
from dragonlite.core.memory import Array
from dragonlite.core.quantization import Grid
from dragonlite.errors import NetError
from dragonlite.nn.model import Model, Training

if TYPE_CHECKING:
    from dragonlite.graph.tensor import Tensor


class Site(Protocol):
    """What a user's `Layer` needs from the engine's layer that it stands for."""

    @property
    def kind(self) -> LayerType: ...

    @property
    def named_state(self) -> dict[str, Tensor]: ...

    @property
    def parameters(self) -> list[Parameter]: ...

    def apply(self, bottoms: list[Tensor]) -> list[Tensor]: ...


class LayerMethods:
    """The four methods through which a net runs Python code on its blobs."""

    def setup(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        """Called once, as the net is built."""

    def reshape(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        """Shape the tops."""

    def forward(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        """Fill the tops' data."""

    def backward(
        self, top: Sequence[Blob], propagate_down: Sequence[bool], bottom: Sequence[Blob]
    ) -> None:
        """Set the diffs of the bottoms that `propagate_down` marks, and add to the parameters'."""


class Layer(LayerMethods, Model):
    """A layer of a net. A subclass overrides `setup`, `reshape`, `forward` and `backward`.

    `reshape` runs before every `forward`. Parameters are added in `setup`, with
    `self.blobs.add_blob(*shape)`. Called on tensors, a layer gives its tops as tensors.
    """

    type: str
    #: The prototxt's `python_param.param_str`. Older scripts know it as `param_str_`.
    param_str: str
    param_str_: str
    phase: int
    _site: Site | None = None
    #: In a quantised net: for each bottom, the grid that the layer reads it on, if any.
    _grids: tuple[Grid | None, ...] = ()
    __blobs: BlobVec

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        layer = super().__new__(cls)  # subclasses seldom call our __init__
        layer.__blobs = BlobVec()
        return layer

    @property
    def blobs(self) -> BlobVec:
        """The layer's parameters."""
        return self.__blobs

    @blobs.setter
    def blobs(self, blobs: BlobVec) -> None:
        if self.__blobs.parameters is not None:
            self.__blobs[:] = blobs
        else:
            self.__blobs = blobs

    def __init__(self, layer_parameter: object = None):
        """Ignores its argument, which is there because Caffe passes the `LayerParameter`."""

    def _build(self, *bottoms: Any, **options: Any) -> Any:
        if self._site is None:
            raise NetError("the layer is in no net", fix="take it from net.layer_dict")
        tops = self._site.apply(list(bottoms), **options)
        return tops[0] if len(tops) == 1 else tops

    def _graph_settings(self) -> Hashable:
        return super()._graph_settings(), self._grids

    def _children(self) -> dict[str, Model]:
        return {}

    def _own_state(self) -> dict[str, Tensor]:
        return self._site.named_state if self._site else {}

    def _own_training(self) -> dict[Tensor, Training]:
        parameters = self._site.parameters if self._site else []
        return {x.tensor: Training(x.gradient, x.lr_mult, x.decay_mult) for x in parameters}

    def _kind(self) -> str:
        return self.type if self._site else super()._kind()

    def _redraw_matrices(self, draw: Callable[[tuple[int, ...]], Array]) -> None:
        if not (self._site and self._site.kind.gains_only):
            super()._redraw_matrices(draw)

    def _lacks_statistics(self) -> bool:
        if not (self._site and self._site.kind.batch_norm):
            return False
        kept = [x for x in self._own_state().values() if not x.trainable]
        return not any(x.get_value().any() for x in kept[:2])
