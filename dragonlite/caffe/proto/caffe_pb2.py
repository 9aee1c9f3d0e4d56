"""The messages and enums of caffe.proto, as in the module that protoc would write."""

from typing import Any

from dragonlite.errors import UnknownAttributeError, did_you_mean
from dragonlite.proto import caffe_pb2 as _schema

__all__ = [name for name in dir(_schema) if not name.startswith("_")]
globals().update({name: getattr(_schema, name) for name in __all__})


def __getattr__(name: str) -> Any:
    raise UnknownAttributeError(
        f"caffe.proto has no {name!r}",
        fix=lambda: (
            did_you_mean(name, __all__) or "it may belong to a fork; this is BVLC Caffe's schema"
        ),
    )
