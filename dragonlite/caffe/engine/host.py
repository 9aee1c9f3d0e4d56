"""Layers that are Python objects working on blobs: the user's, and a few of ours."""

from __future__ import annotations

from typing import Any

from dragonlite.backends.base import Backend
from dragonlite.caffe import python_layer
from dragonlite.caffe.blob import BlobVec
from dragonlite.caffe.engine.layer import Layer
from dragonlite.errors import Error


class HostLayer(Layer):
    """`kind.build` gives an object with the methods of a `python_layer.Layer`."""

    def set_up(self) -> None:
        self._object = self.kind.build(self.context())
        if isinstance(self._object, python_layer.Layer):
            self._object.blobs = self.public.blobs
            self.public = self._object
            self.public.type = self.type
        self._call("setup", BlobVec(self.bottoms), BlobVec(self.tops))
        self.reshape()
        for index, blob in enumerate(self.public.blobs):
            self.parameters.append(self.owned.table.adopt(self.spec, index, blob))
            self.owned.shapes.append(blob.shape)

    def reshape(self) -> None:
        self._call("reshape", BlobVec(self.bottoms), BlobVec(self.tops))

    def forward(self, backend: Backend) -> None:
        self.reshape()
        self._call("forward", BlobVec(self.bottoms), BlobVec(self.tops))

    def backward(self, backend: Backend) -> None:
        self._call("backward", BlobVec(self.tops), list(self.bottom_needs), BlobVec(self.bottoms))

    def _call(self, method: str, *arguments: Any) -> None:
        try:
            getattr(self._object, method)(*arguments)
        except Error as error:
            error.origin = error.origin or self.spec.origin
            raise
        except Exception as error:
            error.add_note(f"in {method}() of {self.spec.origin}")
            raise
