"""`dragonlite compile`."""

from __future__ import annotations

from typing import Annotated

import typer

from dragonlite.cli import flags, messages, onnx_files
from dragonlite.cli.deploy import Ends, Size, Starts, load_part, resize_input
from dragonlite.errors import ArgumentError
from dragonlite.runtime.devices import get_num_threads


def compile(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A deploy net, a .onnx file or a saved function.")
    ],
    output: Annotated[
        str, typer.Option("-o", "--output", metavar="FOLDER", help="Where to write.")
    ],
    weights: Annotated[str, typer.Argument(metavar="WEIGHTS", help="The net's .caffemodel.")] = "",
    name: Annotated[
        str, typer.Option(metavar="WORD", help="Starts the names of the files and the C symbols.")
    ] = "net",
    target: Annotated[
        str,
        typer.Option(
            metavar="[SYSTEM-]CPU",
            help="linux, macos, windows or mingw; and x86-64, x86-64-v2 to -v4, or arm64.",
        ),
    ] = "native",
    threads: Annotated[
        int | None, typer.Option(metavar="N", min=1, max=1024, help="Split the work for so many.")
    ] = None,
    starts: Starts = "",
    ends: Ends = "",
    size: Size = "",
    precision: flags.Precision = "",
    level: flags.Level = None,
    stage: flags.Stages = "",
    fork: flags.Fork = "",
) -> None:
    """Write a net as an object file, with a header, for a C or C++ program. Its sizes stay free."""
    from dragonlite.core.archive import is_saved_function
    from dragonlite.deploy import sources
    from dragonlite.deploy.native import write_native
    from dragonlite.deploy.targets import target_named
    from dragonlite.nn.saved import load_function

    chosen = target_named(target)
    if onnx_files.is_onnx(model):
        parts = {"--from": starts, "--to": ends, "--size": size}
        onnx_files.refuse_net_options(
            model, weights=weights, level=level, stage=stage, fork=fork, **parts
        )
        graph = sources.of_function(onnx_files.as_function(onnx_files.loaded(model), precision))
    elif not is_saved_function(model):
        net, outputs = load_part(model, weights, starts, ends, level, stage, precision, fork)
        resize_input(net, size)
        graph = next(sources.of_net(net, outputs, fixed_size=False, fixed_batch=False))
    elif weights or starts or ends or size or precision or level or stage or fork:
        message = f"{model!r} is a saved function, which has its own weights, sizes and outputs"
        raise ArgumentError(message, fix="give only --output, --name, --target and --threads")
    else:
        graph = sources.of_function(load_function(model))
    write_native(graph, output, name, chosen, threads or get_num_threads())
    messages.result(
        f"Wrote {name}.o, {name}.h, {name}.weights and example.c in {output}, for {chosen}. "
        f"Build them with: cc example.c {name}.o -lm -lpthread"
    )
