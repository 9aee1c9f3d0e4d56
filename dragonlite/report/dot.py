"""A diagram in Graphviz's language."""

from __future__ import annotations

from dragonlite.errors import printable
from dragonlite.report.diagram import COLOURS, Diagram
from dragonlite.report.scene import WIRE

# Graphviz reads entities and backslash codes even inside quotes.
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})


def _quoted(*lines: str) -> str:
    return '"' + "\\n".join(printable(line).translate(_ESCAPES) for line in lines) + '"'


def as_dot(diagram: Diagram, direction: str = "TB") -> str:
    names = {box: f"n{number}" for number, box in enumerate(diagram.boxes)}
    lines = [
        f"rankdir={direction}",
        f"graph [label={_quoted(diagram.title)}, labelloc=t, fontname=Helvetica]",
        'node [shape=box, style="rounded,filled", fontname=Helvetica, fontsize=11]',
        f'edge [color="{WIRE}", fontname=Helvetica, fontsize=10]',
    ]
    for box, name in names.items():
        fill, outline = COLOURS[box.role]
        lines.append(f'{name} [label={_quoted(*box.lines)}, fillcolor="{fill}", color="{outline}"]')
    for number, flow in enumerate(diagram.flows):
        source, label = names[flow.source], _quoted(flow.label)
        lines += [f"{source} -> {names[reader]} [label={label}]" for reader in flow.readers]
        if not flow.readers:
            lines.append(f'out{number} [label={label}, shape=plaintext, style=""]')
            lines.append(f"{source} -> out{number}")
    return "digraph net {\n" + "".join(f"  {line};\n" for line in lines) + "}\n"
