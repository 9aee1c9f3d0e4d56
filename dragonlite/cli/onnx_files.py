"""Loading a .onnx file for a subcommand, and giving its inputs their shapes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from dragonlite.cli.flags import building_with
from dragonlite.errors import ArgumentError
from dragonlite.graph.tensor import Tensor
from dragonlite.runtime.function import Function

if TYPE_CHECKING:
    from dragonlite.onnx import ImportedModel


def is_onnx(path: str) -> bool:
    return path.lower().endswith(".onnx")


def refuse_net_options(path: str, **given: object) -> None:
    """Raise if any of the options in `given`, which only a Caffe net takes, is set."""
    if names := [name for name, value in given.items() if value]:
        message = f"{path!r} is an ONNX model, which takes no {' or '.join(names)}"
        raise ArgumentError(message, fix="leave that out")


def loaded(path: str) -> ImportedModel:
    from dragonlite.onnx import load

    return load(path)


def as_function(
    model: ImportedModel, precision: str = "", shapes: Mapping[str, Sequence[int]] | None = None
) -> Function:
    """The model as a function, for inputs of `shapes` or else of the file's own shapes."""
    from dragonlite.onnx import importing

    with building_with(precision, ""):
        return importing.as_function(model, inputs_with_shapes(model, shapes) if shapes else None)


def inputs_with_shapes(
    model: ImportedModel, shapes: Mapping[str, Sequence[int]]
) -> dict[str, Tensor]:
    """A tensor for each of the model's inputs. `shapes` overrides the declared shapes."""
    declared = model.declared_inputs()
    for name in shapes.keys() - declared.keys():
        raise ArgumentError(f"the model has no input {name!r}", fix=f"it has {', '.join(declared)}")
    for name, shape in shapes.items():
        declared[name] = Tensor.leaf(
            tuple(shape),
            declared[name].dtype if declared[name].spec else declared[name].declared_dtype,
        )
        declared[name].name = name
    return declared


def typical_shapes(
    model: ImportedModel, stated: Mapping[str, Sequence[int]]
) -> dict[str, Sequence[int]]:
    """Each input's shape: the `stated` one, or the file's with a free batch size as 1."""
    shapes = dict(stated)
    for name, _, dims in (port for port in model.inputs if port.name not in stated):
        if dims is None or not all(isinstance(dim, int) for dim in dims[1:]):
            raise ArgumentError(
                f"input {name!r} has the shape {dims}",
                fix=f"state its sizes, as in --shape {name}=1x3x224x224",
            )
        shapes[name] = [dim if isinstance(dim, int) else 1 for dim in dims]
    return shapes


def picture_shape(model: ImportedModel, size: str) -> tuple[int, ...]:
    """The shape of a batch of one picture for the model's only input, sized by `--size`."""
    shapes = [port.shape for port in model.inputs]
    if len(shapes) != 1 or shapes[0] is None or len(shapes[0]) != 4 or shapes[0][1] not in (1, 3):
        message = (
            "pictures need one input of (batch, 1 or 3 channels, "
            f"height, width), but the model has {shapes}"
        )
        raise ArgumentError(message, fix="run it from Python, with dragonlite.onnx.load")
    channels, *sides = shapes[0][1:]
    height, width = map(int, size.split("x")[::-1]) if size else sides
    if not (isinstance(channels, int) and isinstance(height, int) and isinstance(width, int)):
        raise ArgumentError(
            "the model takes pictures of any size", fix="choose one, as in --size 224x224"
        )
    return 1, channels, height, width
