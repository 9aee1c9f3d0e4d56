"""`dragonlite summary` of a .onnx file."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from dragonlite.cli.onnx_files import inputs_with_shapes, loaded, typical_shapes
from dragonlite.core.sizes import example
from dragonlite.errors import printable
from dragonlite.graph.deferred import tensors_in
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.walk import ancestors
from dragonlite.report.table import shape_text, table


def summarise(path: str, shapes: Mapping[str, Sequence[int]], as_json: bool) -> None:
    model = loaded(path)
    _, reader = model.read(list(inputs_with_shapes(model, typical_shapes(model, shapes)).values()))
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
