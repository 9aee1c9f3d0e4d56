"""The DummyData layer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from dragonlite.caffe.engine.blob import Blob
from dragonlite.caffe.engine.fillers import Start
from dragonlite.caffe.engine.python_layer import LayerMethods
from dragonlite.core.storage import Storage
from dragonlite.errors import NetError
from dragonlite.graph.seeds import drawing_from
from dragonlite.proto import Message, caffe_pb2

_T = TypeVar("_T")
_OLD_SIZES = ("num", "channels", "height", "width")


class DummyData(LayerMethods):
    """Fills a layer's tops from fillers.

    Random tops are drawn for each pass. Constant ones are filled once, since scripts write to them.
    """

    def __init__(self, layer: Message, stream: Storage) -> None:
        self._stream = stream
        settings, count = layer.dummy_data_param, len(layer.top)
        fillers = settings.data_filler or [caffe_pb2.FillerParameter()]
        self._fillers = _for_each_top(fillers, "data_filler", count)
        if not any(getattr(settings, name) for name in _OLD_SIZES):
            shapes = _for_each_top(settings.shape, "shape", count)
            self._shapes = [tuple(shape.dim) for shape in shapes]
        elif settings.shape:
            raise NetError(
                "dummy_data_param has both shape and num, channels, height or width",
                fix="keep only shape",
            )
        else:
            sizes = [_for_each_top(getattr(settings, name), name, count) for name in _OLD_SIZES]
            self._shapes = list(zip(*sizes, strict=True))

    def setup(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        for blob, shape, filler in zip(top, self._shapes, self._fillers, strict=True):
            blob.reshape(*shape)
            blob.data_storage.write(Start.of(filler).values(shape))

    def forward(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        with drawing_from(self._stream):
            for blob, filler in zip(top, self._fillers, strict=True):
                if filler.type != "constant":
                    blob.data_storage.write(Start.of(filler).values(blob.shape))


def _for_each_top(values: Sequence[_T], name: str, count: int) -> list[_T]:
    if len(values) not in (1, count):
        raise NetError(
            f"dummy_data_param gives {name} {len(values)} times, for {count} tops",
            fix="give it once for all, or once for each",
        )
    return list(values) * (count // len(values))
