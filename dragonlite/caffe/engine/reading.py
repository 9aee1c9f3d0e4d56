"""A net's definition from its prototxt. The cache has it, if the same bytes were read before."""

from __future__ import annotations

import dataclasses
import os

from dragonlite.base import cache
from dragonlite.base.files import StrPath
from dragonlite.caffe.engine.registry import has_users_types
from dragonlite.caffe.formats.definition import NetDefinition, define
from dragonlite.caffe.formats.prototxt import prototxt_bytes, read_prototxt
from dragonlite.proto import Message, caffe_pb2


def read_definition(path: StrPath, defaults: Message, overrides: Message) -> NetDefinition:
    """The net in the state that the file has, between these two `NetState`s."""
    content, states = prototxt_bytes(path), [x.SerializeToString() for x in (defaults, overrides)]
    key = cache.key_of("definition", os.fspath(path), cache.digest(content), states)
    # A registered type brings a block of its own, which changes how the text is parsed.
    known = None if has_users_types() else key

    def parsed() -> NetDefinition:
        net, source = read_prototxt(path, caffe_pb2.NetParameter, content)
        state = caffe_pb2.NetState()
        for given in (defaults, net.state, overrides):
            state.MergeFrom(given)
        return dataclasses.replace(define(net, source, state), key=key)

    return cache.recalled(known, parsed)
