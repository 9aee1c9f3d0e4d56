"""Writing nets in Python: `layers.<Type>(...)` gives tops, and a `NetSpec` names them."""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from dragonlite.caffe.compat.message_fields import assign_proto, unknown_field
from dragonlite.caffe.formats.prototxt.user_blocks import block_of
from dragonlite.errors import (
    DTypeError,
    Origin,
    UnknownAttributeError,
    UnknownNameError,
    blaming,
    did_you_mean,
)
from dragonlite.proto import Message, caffe_pb2

__all__ = [
    "Function",
    "Layers",
    "NetSpec",
    "Parameters",
    "Top",
    "assign_proto",
    "layers",
    "param_name_dict",
    "params",
    "to_proto",
]


def param_name_dict() -> dict[str, str]:
    """The stem of each `<stem>_param` field of a layer, by the type that it configures."""
    return {
        field.message_type.name.removesuffix("Parameter"): field.name.removesuffix("_param")
        for field in caffe_pb2.LayerParameter.DESCRIPTOR.fields
        if field.name.endswith("_param")
    }


_STEMS = param_name_dict() | {
    "ConvolutionDepthwise": "convolution",
    "Deconvolution": "convolution",
    "DepthwiseConvolution": "convolution",
    "Im2col": "convolution",
    "LSTM": "recurrent",
    "Normalize": "norm",
    "RNN": "recurrent",
    "ROIAlign": "roi_pooling",
}


class Top:
    """Output number `n` of the layer `fn`."""

    def __init__(self, fn: Function, n: int):
        self.fn = fn
        self.n = n

    def to_proto(self) -> Message:
        """A NetParameter of the layers that this depends on."""
        return to_proto(self)


class Function:
    """A layer: its type, the tops that it reads, and its fields."""

    def __init__(self, type_name: str, inputs: Sequence[Top], params: Mapping[str, Any]):
        for index, given in enumerate(inputs):
            if not isinstance(given, Top):
                # Callers match the whole of this message, so the remedy goes in a note.
                error = DTypeError(
                    f"{type_name} input {index} is not a Top (type is {type(given)})"
                )
                error.add_note("  fix: pass tops one by one (*tops), and settings by keyword")
                raise error
        self.type_name = type_name
        self.inputs = inputs
        self.params = dict(params)
        self.ntop: int = self.params.pop("ntop", 1)
        self.in_place: bool = self.params.pop("in_place", False)
        self.tops = tuple(Top(self, n) for n in range(self.ntop))


class NetSpec:
    """Assigning a top to an attribute or an item names it, and the layer that makes it."""

    tops: OrderedDict[str, Any]

    def __init__(self) -> None:
        vars(self)["tops"] = OrderedDict()

    def __setitem__(self, name: str, top: Top | Function) -> None:
        self.tops[name] = top

    def __getitem__(self, name: str) -> Any:
        tops = vars(self).get("tops", {})  # copy and pickle look for methods before it is set
        if name not in tops:
            raise _UnknownTopError(
                f"the NetSpec has no top named {name!r}",
                fix=lambda: (
                    did_you_mean(str(name), tops) or "assign it before the layers that read it"
                ),
            )
        return tops[name]

    def __setattr__(self, name: str, top: Top | Function) -> None:
        self[name] = top
        if name in ("keys", "vals", "update"):  # a top hides a method that BVLC's NetSpec lacks
            vars(self)[name] = top

    def __getattr__(self, name: str) -> Any:
        return self[name]

    def __delitem__(self, name: str) -> None:
        self[name]  # raises if there is none
        del self.tops[name]

    def __contains__(self, name: str) -> bool:
        return name in self.tops

    def keys(self) -> list[str]:
        return list(self.tops)

    def vals(self) -> list[Top | Function]:
        return list(self.tops.values())

    def update(self, name: str, params: Mapping[str, Any]) -> None:
        """Set more fields of the layer that makes the top `name`."""
        _layer_of(self[name], f"the NetSpec's {name!r}").params.update(params)

    def to_proto(self) -> Message:
        """A NetParameter of every named layer and all that they depend on."""
        roots = [_layer_of(top, f"the NetSpec's {name!r}") for name, top in self.tops.items()]
        return _write_net(roots, {top: name for name, top in self.tops.items()})


class _UnknownTopError(UnknownNameError, AttributeError):
    """A KeyError, as in pycaffe, and also an AttributeError, which `hasattr` needs."""


def to_proto(*tops: Top | Function) -> Message:
    """A NetParameter of the layers that `tops` depend on, named by type and number."""
    return _write_net([_layer_of(top, "an argument of to_proto") for top in tops], {})


def _layer_of(top: object, what: str) -> Function:
    if isinstance(top, Top):
        return top.fn
    if isinstance(top, Function):
        return top
    raise _NotATopError(
        f"{what} is a {type(top).__name__}, not a top",
        fix="give each top of a layer its own name: n.data, n.label = L.Data(ntop=2, ...)",
    )


class _NotATopError(DTypeError, AttributeError):
    """Also an AttributeError, since pycaffe fails on a missing method."""


def _in_order(roots: Iterable[Function]) -> Iterator[Function]:
    """Each layer once, after its inputs. Nets can be deeper than Python's stack."""
    done: set[Function] = set()
    stack = list(roots)[::-1]
    while stack:
        if waiting := [top.fn for top in stack[-1].inputs if top.fn not in done]:
            stack += reversed(waiting)
        elif (fn := stack.pop()) not in done:
            done.add(fn)
            yield fn


def _write_net(roots: Iterable[Function], names: dict[Top | Function, str]) -> Message:
    counts: Counter[str] = Counter()

    def name_of(thing: Top | Function, type_name: str) -> str:
        if thing not in names:
            counts[type_name] += 1
            names[thing] = f"{type_name}{counts[type_name]}"
        return names[thing]

    net = caffe_pb2.NetParameter()
    written: dict[Function, Message] = {}
    for fn in _in_order(roots):
        bottoms = [written[top.fn].top[top.n] for top in fn.inputs]
        tops = bottoms if fn.in_place else [name_of(top, fn.type_name) for top in fn.tops]
        name = name_of(fn.tops[0] if fn.tops else fn, fn.type_name)
        layer = written[fn] = net.layer.add(name=name, type=fn.type_name, bottom=bottoms, top=tops)
        with blaming(Origin(layer=name, layer_type=fn.type_name)):
            _write_fields(layer, fn)
    return net


def _write_fields(layer: Message, fn: Function) -> None:
    """Write `fn`'s keywords into the type's own block if it has the field, or else into `layer`."""
    stem = _STEMS.get(fn.type_name)
    owners = [getattr(layer, f"{stem}_param"), layer] if stem else [layer]
    if fn.type_name == "Normalize":  # happynear's and Dragon's have a block of their own
        owners.append(layer.normalize_param)
    fields = dict(fn.params)
    if (block := block_of(fn.type_name)) is not None:
        owners = [layer.Extensions[block], layer]
        fields |= fields.pop(block.name, {})
    for key, value in fields.items():
        owner = next((x for x in owners if key in x.DESCRIPTOR.fields_by_name), None)
        if owner is None:
            raise unknown_field(key, owners)
        assign_proto(owner, key, value)


class Layers:
    """`layers.<Type>(*bottoms, ntop=1, in_place=False, **fields)` specifies a layer.

    It returns the top, a tuple if there are several, or the layer itself if there are none.
    """

    def __getattr__(self, type_name: str) -> Callable[..., Any]:
        if type_name.startswith("_"):  # Python's own probes, such as __wrapped__
            raise AttributeError(type_name)

        def specify(*bottoms: Top, **fields: Any) -> Top | tuple[Top, ...] | Function:
            fn = Function(type_name, bottoms, fields)
            return fn.tops[0] if len(fn.tops) == 1 else fn.tops or fn

        return specify


class Parameters:
    """`params.<Type>.<NAME>` is a value of an enum, such as `params.Pooling.MAX`."""

    def __getattr__(self, type_name: str) -> Any:
        if message := vars(caffe_pb2).get(f"{type_name}Parameter"):
            return message
        raise UnknownAttributeError(
            f"caffe.proto has no {type_name}Parameter",
            fix=lambda: (
                did_you_mean(type_name, param_name_dict()) or "write params.<layer type>.<VALUE>"
            ),
        )


layers = Layers()
params = Parameters()
