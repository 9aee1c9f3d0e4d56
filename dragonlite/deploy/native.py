"""Writes a graph as an object file, its weights, a C header and an example."""

from __future__ import annotations

import os
import re
import string
from collections.abc import Sequence
from pathlib import Path

from dragonlite.backends.cpu.codegen.llvm import compile_object
from dragonlite.backends.cpu.codegen.printer import KERNEL_NAME
from dragonlite.backends.cpu.machine import Machine
from dragonlite.backends.cpu.run.pool import native_source
from dragonlite.base.collector import collector_paused
from dragonlite.base.files import StrPath, atomic_write, write_failure
from dragonlite.base.version import VERSION
from dragonlite.compiler.task import Task
from dragonlite.core.sizes import Size
from dragonlite.deploy.detectors import without_host_layers
from dragonlite.deploy.image import NativeImage
from dragonlite.deploy.sources import ExportGraph
from dragonlite.deploy.targets import Target
from dragonlite.errors import ArgumentError, ExportError
from dragonlite.graph.host import HostOp
from dragonlite.graph.op import NARROW_PRECISIONS
from dragonlite.graph.primitives.nonzero import TruePlaces
from dragonlite.graph.requirements import Requirement
from dragonlite.graph.seeds import is_stream
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.walk import ancestors
from dragonlite.runtime.image import warn_of_float32


def write_native(
    graph: ExportGraph, folder: StrPath, name: str, target: Target, threads: int
) -> None:
    """Write `<name>.o`, `<name>.h`, `<name>.weights` and `example.c`, tuned for `threads`."""
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name) or name.lower() == "dl":
        fix = "use letters, digits and _, as in face_detector"
        raise ArgumentError(f"{name!r} cannot start the names in a C header", fix=fix)
    precisions = Task(graph.inputs, graph.outputs).precisions().intersection(NARROW_PRECISIONS)
    target = target.for_precisions(precisions)
    machine = Machine.with_features(target.code_target.has, threads)
    for precision in sorted(precisions.difference(machine.dots)):
        warn_of_float32(precision, str(target))
    with collector_paused():
        image = NativeImage(*_without_python(graph), target, machine)
    fields = {
        "name": name,
        "NAME": name.upper(),
        "version": VERSION,
        "target": str(target),
        "inputs": _listed(graph.input_names, graph.inputs),
        "input_count": str(len(graph.inputs)),
        "outputs": _listed(graph.output_names, graph.outputs),
        "output_count": str(len(graph.outputs)),
        "runtime": _template("runtime.h").template,
    }
    files: dict[str, Sequence[bytes | bytearray]] = {
        f"{name}.o": [compile_object(_module(image, name, target), target.code_target)],
        f"{name}.weights": image.weights.pieces(),
        f"{name}.h": [_template("net.h").substitute(fields).encode()],
        "example.c": [_template("example.c").substitute(fields).encode()],
    }
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        raise write_failure(folder, error) from None
    for file_name, pieces in files.items():
        with atomic_write(Path(folder, file_name)) as file:
            file.writelines(pieces)


def _template(name: str) -> string.Template:
    return string.Template(Path(__file__).with_name("c").joinpath(name).read_text())


def _listed(names: list[str], tensors: list[Tensor]) -> str:
    """The header comment's lines about these tensors. Their names are made safe for a comment."""
    lines = []
    for number, (name, x) in enumerate(zip(names, tensors, strict=True)):
        sizes = ", ".join("any" if isinstance(dim, Size) else str(dim) for dim in x.shape)
        lines.append(f" *   {number}: {re.sub(r'[^A-Za-z0-9_.-]', '_', name)}, {x.dtype} ({sizes})")
    return "\n".join(lines) or " *   none"


def _without_python(graph: ExportGraph) -> tuple[ExportGraph, list[Requirement]]:
    """The graph with operators for its host layers, and all that it requires of sizes."""
    for x in ancestors(graph.outputs, set(graph.inputs)):
        if x.storage and is_stream(x.storage):
            message = "it draws random numbers, and compiled code keeps no state for that"
            raise ExportError(message, origin=x.origin, fix="run that layer in the TEST phase")
    leaves = {x: Tensor.leaf(x.shape, x.dtype) for x in graph.inputs}
    outputs = without_host_layers(graph.outputs, leaves)
    stated = [r for x in ancestors(outputs) for r in x.requirements]
    for x in ancestors(outputs):
        if isinstance(x.op, HostOp) and not isinstance(x.op, TruePlaces):
            raise ExportError(
                "it runs Python code, which cannot be compiled",
                origin=x.origin,
                fix="write it with operators, as register_layer does; or compile the parts before "
                "and after it, with --to and --from",
            )
    return graph._replace(inputs=list(leaves.values()), outputs=outputs), stated


def _module(image: NativeImage, name: str, target: Target) -> str:
    """LLVM IR whose one public symbol is `<name>_image`, a `dl_image` of runtime.h."""
    kernels = [
        text.replace(f"@{KERNEL_NAME}(", f"@kernel{n}(") for text, n in image.kernels.items()
    ]
    lines = "\n".join([*kernels, native_source(target.code_target.triple)]).splitlines()
    declared = dict.fromkeys(line for line in lines if line.startswith("declare "))
    code = "\n".join(line for line in lines if line not in declared)
    code = code.replace("define void @", "define internal void @")
    code = code.replace(" nounwind ", f' nounwind "tune-cpu"="{target.tuned_for}" ')

    def array(label: str, kind: str, items: list[object]) -> str:
        listed = ", ".join(f"{kind} {item}" for item in items)
        return f"@{label} = internal constant [{len(items)} x {kind}] [{listed}]"

    parts = ", ".join(f"ptr @{x}" for x in ("words", "texts", "kernels", "run", "serve"))
    return "\n".join(
        [
            code,
            *declared,
            array("words", "i64", [int(word) for word in image.words]),
            array("texts", "i8", list(image.words.texts)),
            array("kernels", "ptr", [f"@kernel{number}" for number in image.kernels.values()]),
            f"@{name}_image = constant {{ ptr, ptr, ptr, ptr, ptr }} {{ {parts} }}",
        ]
    )
