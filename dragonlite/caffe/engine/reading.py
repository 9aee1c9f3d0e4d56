"""A net's definition from its prototxt. The cache has it, if the same bytes were read before."""

from __future__ import annotations

import os
from collections.abc import Mapping

from dragonlite.base import cache
from dragonlite.base.files import StrPath, read_bytes
from dragonlite.caffe.engine.registry import has_users_types
from dragonlite.caffe.formats import MAX_PROTOTXT_BYTES
from dragonlite.caffe.formats.definition import NetDefinition, define, state_for
from dragonlite.caffe.formats.stated_fork import stated_fork
from dragonlite.proto import caffe_pb2


def read_definition(path: StrPath, phase: int, stated: Mapping[str, object]) -> NetDefinition:
    """The definition of the net in the prototxt at `path`.

    The file's own `state` overrides `phase`. `stated` has `NetState` fields that override both.
    """
    content = read_bytes(path, "prototxt", MAX_PROTOTXT_BYTES)
    parts = os.fspath(path), cache.digest(content), phase, stated, stated_fork()
    key = cache.key_of("definition", *parts)

    def parsed() -> NetDefinition:
        from dragonlite.caffe.formats.prototxt import read_prototxt
        from dragonlite.caffe.formats.splits import with_splits

        net, source = read_prototxt(path, caffe_pb2.NetParameter, content)
        definition = define(net, source, state_for(net, phase, caffe_pb2.NetState(**stated)))
        return definition._replace(key=key, wired=with_splits(definition))

    # A registered type brings a block of its own, which changes how the text is parsed.
    return cache.recalled(None if has_users_types() else key, parsed, _has_only_our_forks)


def _has_only_our_forks(definition: NetDefinition) -> bool:
    """Whether the definition may be cached: the key does not cover other packages' forks."""
    from dragonlite.caffe.formats.dialects.index import BUILT_IN

    return all(name in BUILT_IN for name, _ in definition.forks)
