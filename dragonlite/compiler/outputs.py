"""Stores a plan's outputs in the caller's buffers: directly where that is safe, or by a copy."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from dragonlite.compiler.fusion import Group, is_computed, takes_registers
from dragonlite.compiler.layout import Layout, View
from dragonlite.compiler.lowered import Copy
from dragonlite.graph.primitives.concat import Concat
from dragonlite.graph.scopes import origin_scope
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.walk import ancestors


def has_memory(base: Tensor) -> bool:
    """Whether `base` gets a buffer that the plan's kernels write."""
    return is_computed(base) or isinstance(base.op, Concat)


def _row_major_copy(x: Tensor, layout: Layout) -> Tensor:
    with origin_scope(x.origin):
        copy = Copy()(x)
    layout[copy] = View.dense(copy)
    return copy


def give_outputs_memory(
    outputs: Sequence[Tensor], first_part: int, layout: Layout
) -> tuple[list[Tensor], list[Tensor]]:
    """All nodes in order, and for each output the node that is stored in its memory.

    The outputs from `first_part` on belong to the second part, whose kernels must write them.
    """
    early = set(ancestors(outputs[:first_part]) if first_part < len(outputs) else ())
    bases: dict[Tensor, None] = {}
    copies: dict[Tensor, list[Tensor]] = {}
    for number, output in enumerate(outputs):
        view = layout[output]
        base = view.base
        made_here = has_memory(base) and (number < first_part or base not in early)
        if not (made_here and view.whole and view.is_dense(range(output.ndim))) or base in bases:
            base = _row_major_copy(output, layout)
            copies.setdefault(output, []).append(base)
        bases[base] = None
    return [x for node in ancestors(outputs) for x in (node, *copies.get(node, ()))], list(bases)


def delay_unsafe_overwrites(
    groups: list[Group], bases: list[Tensor], old_inputs: Mapping[int, Tensor], layout: Layout
) -> None:
    """Send an output through a temporary if it would overwrite an input that is still to be read.

    `old_inputs` has the input that each such output overwrites. `groups` and `bases` are changed.
    """
    first_writer = {layout[x].base: group for group in reversed(groups) for x in group.stored}
    last_reader = {layout[x].base: group for group in groups for x in group.reads}
    for output, old_input in old_inputs.items():
        base = bases[output]
        writer, reader = first_writer[base], last_reader.get(old_input)
        if reader is None or reader.position < writer.position:
            continue
        if reader is not writer or not _reads_where_it_writes(writer, old_input, base, layout):
            bases[output] = copy = _row_major_copy(base, layout)
            # The same bytes in the same order, whatever shape and layout `base` has.
            layout[copy] = View(copy, base.shape, layout[base].strides)
            groups.append(Group(groups[-1].position + 1, None, [copy], [copy]))


def _reads_where_it_writes(group: Group, old_input: Tensor, base: Tensor, layout: Layout) -> bool:
    """Whether `group` reads `old_input` only at the element of `base` that it then stores."""
    if group.folds or not any(layout[x] == layout[base] for x in group.stored):
        return False
    written = layout[base]
    return all(
        takes_registers(node)
        and layout[x].whole
        and all(layout[x].strides[axis] == written.strides[axis] for axis in written.long_axes)
        for node in group.nodes
        for x in node.inputs
        if x not in group.nodes and layout[x].base is old_input
    )
