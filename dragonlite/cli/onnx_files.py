"""What the subcommands do when their model is a .onnx file."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from time import perf_counter
from typing import TYPE_CHECKING, Any

import numpy as np

from dragonlite.backends.cpu.backend import CpuBackend
from dragonlite.backends.cpu.run.timing import TimingBackend
from dragonlite.base.progress import tracked
from dragonlite.cli import messages
from dragonlite.cli.flags import building_with
from dragonlite.cli.time_table import node_table
from dragonlite.core.sizes import example
from dragonlite.errors import ArgumentError, printable
from dragonlite.graph.deferred import tensors_in
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.walk import ancestors
from dragonlite.report.chrome_trace import write_trace
from dragonlite.report.profile import Profile
from dragonlite.report.table import shape_text, table
from dragonlite.runtime.function import Function, internals_of

if TYPE_CHECKING:
    from dragonlite.onnx import ImportedModel


def is_onnx(path: str) -> bool:
    return path.lower().endswith(".onnx")


def refuse_net_options(path: str, **given: object) -> None:
    """`given` are those that only a Caffe net takes."""
    if names := [name for name, value in given.items() if value]:
        message = f"{path!r} is an ONNX model, which takes no {' or '.join(names)}"
        raise ArgumentError(message, fix="leave that out")


def loaded(path: str) -> ImportedModel:
    from dragonlite.onnx import load

    return load(path)


def as_function(
    model: ImportedModel, precision: str = "", shapes: Mapping[str, Sequence[int]] | None = None
) -> Function:
    """For inputs of these shapes, or else of those that the file declares."""
    from dragonlite.onnx import importing

    with building_with(precision, ""):
        return importing.as_function(model, _inputs(model, shapes) if shapes else None)


def _inputs(model: ImportedModel, shapes: Mapping[str, Sequence[int]]) -> dict[str, Tensor]:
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
    """Each input's shape, with a batch of 1 if that is free."""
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
    """That of one picture for the model's only input, sized as `--size` says."""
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


def summarise(path: str, shapes: Mapping[str, Sequence[int]], as_json: bool) -> None:
    model = loaded(path)
    _, reader = model.read(list(_inputs(model, typical_shapes(model, shapes)).values()))
    rows, counted = list[dict[str, Any]](), set[Tensor]()
    for origin, outputs in reader.trail:
        made = [y for y in tensors_in(outputs) if not reader.known.follows_from_shapes(y)]
        own = [x for x in ancestors(made, counted) if x not in counted]
        counted.update(own)
        if made:  # the arithmetic on shapes is gone
            rows.append(
                {
                    "name": origin.layer,
                    "type": origin.layer_type,
                    "shapes": [list(map(example, y.shape)) for y in made],
                    "parameters": sum(example(x.size) for x in own if x.is_variable),
                    "flops": sum(example(x.flops) for x in own),
                }
            )
    totals = {key: sum(row[key] for row in rows) for key in ("parameters", "flops")}
    if as_json:
        print(json.dumps({"layers": rows, **totals}, indent=2))
        return
    for word, ports in ("Input", model.inputs), ("Output", model.outputs):
        for port in ports:
            print(printable(f"{word} {port.name}: {port.dtype} {port.shape}"))
    lines = [
        [
            row["name"],
            row["type"],
            ", ".join(map(shape_text, row["shapes"])),
            *(f"{row[key]:,}" if row[key] else "" for key in totals),
        ]
        for row in [*rows, {"name": "Total", "type": "", "shapes": [], **totals}]
    ]
    print("", *table(["Node", "Type", "Output", ">Parameters", ">FLOPs"], lines), sep="\n")


def time_model(
    path: str, shapes: Mapping[str, Sequence[int]], precision: str, iterations: int, trace: str
) -> None:
    model = loaded(path)
    shapes = typical_shapes(model, shapes)
    call, rng = as_function(model, precision, shapes), np.random.default_rng(0)
    arrays = [rng.random(shapes[port.name]).astype(port.dtype) for port in model.inputs]
    call(*arrays)  # compiles
    start = perf_counter()
    for _ in tracked(range(iterations), "Timing"):
        call(*arrays)
    messages.result(f"Fused forward pass: {(perf_counter() - start) * 1000 / iterations:g} ms.")
    if not isinstance(call.backend, CpuBackend):
        return
    timer, form = TimingBackend(call.backend), internals_of(call).graph.declared_form()
    for number in tracked(range(iterations + 1), "Timing kernels"):
        form.run(timer)
        if not number:  # it compiled, and packed the weights
            timer.restart()
    profile = Profile(timer.timings, iterations)
    for line in node_table(profile):
        messages.result(line)
    if trace:
        write_trace({"Fused": profile.spans}, trace)
        messages.result(f"Wrote {trace}")
