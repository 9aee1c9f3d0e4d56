"""`dragonlite predict`."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Callable, Container, Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import typer

from dragonlite.base.files import read_lines, write_failure
from dragonlite.caffe import TEST, Net
from dragonlite.caffe.engine.net import engine_of
from dragonlite.caffe.formats.prototxt import parse_prototxt
from dragonlite.cli import flags, onnx_files
from dragonlite.cli.boxes import Detection, draw_boxes
from dragonlite.cli.deploy import Deploy, Size, Trained
from dragonlite.cli.device import choose_device
from dragonlite.cli.model import load_net
from dragonlite.cli.pictures import (
    Channels,
    Mean,
    Order,
    PictureInput,
    Scale,
    Std,
    net_picture_shape,
    pictures_in,
    read_picture,
)
from dragonlite.core.memory import Array
from dragonlite.errors import ArgumentError, NetError, ShapeError, printable
from dragonlite.proto import caffe_pb2


def predict(
    model: Deploy,
    weights: Trained,
    images: Annotated[
        list[str] | None, typer.Argument(metavar="IMAGE...", help="The pictures to run it on.")
    ] = None,
    mean: Mean = "0",
    scale: Scale = 1,
    std: Std = "1",
    channels: Channels = None,
    labels: Annotated[
        str, typer.Option(metavar="FILE", help="A class name on each line, or SSD's label map.")
    ] = "",
    size: Size = "",
    blob: Annotated[str, typer.Option(metavar="NAME", help="The blob that has the scores.")] = "",
    top: Annotated[int, typer.Option(metavar="N", min=1, help="How many classes to show.")] = 5,
    threshold: Annotated[float, typer.Option(metavar="X", help="A box's least score.")] = 0.5,
    output: Annotated[
        str, typer.Option(metavar="FOLDER", help="Where a detector's pictures go.")
    ] = ".",
    gpu: flags.Gpu = "",
    precision: flags.Precision = "",
    fork: flags.Fork = "",
) -> None:
    """Show each image's top classes, or draw a detector's boxes on it."""
    if gpu:
        choose_device(gpu)
    images, is_onnx = pictures_in(model, weights, images), onnx_files.is_onnx(model)
    if is_onnx:
        onnx_files.refuse_net_options(model, fork=fork)
    runner = (
        _onnx_runner(model, size, blob, precision)
        if is_onnx
        else _net_runner(load_net(model, TEST, weights, None, "", precision, fork), size, blob)
    )
    as_input = PictureInput(
        runner.shape, mean, scale, std, channels or (Order.RGB if is_onnx else Order.BGR)
    )
    names = _read_labels(labels) if labels else {}
    written: set[str] = set()
    for path in images:
        rgb = read_picture(path)
        values = runner.run(as_input(rgb))
        if not runner.detects:
            _print(path, *_top_classes(runner.output, values, names, top))
            continue
        stem = _unused_stem(Path(path).stem, written)
        written.add(stem)
        picture = os.path.join(output, f"{stem}.boxes.png")
        boxes = _boxes(values, threshold, names, rgb)
        try:
            os.makedirs(output or ".", exist_ok=True)
        except OSError as error:
            raise write_failure(picture, error) from None
        draw_boxes(rgb, boxes, picture)
        count = f"{len(boxes)} box{'es' * (len(boxes) != 1)}"
        lines = [f"{box.caption} at {box.corners}" for box in boxes]
        _print(f"{path}: {count}, drawn in {os.path.normpath(picture)}", *lines)


def _unused_stem(stem: str, taken: Container[str]) -> str:
    """`stem`, numbered from 2 if need be, so that no picture overwrites an earlier one."""
    numbered = (f"{stem}-{number}" for number in itertools.count(2))
    return next(name for name in itertools.chain([stem], numbered) if name not in taken)


class _Runner(NamedTuple):
    """A net or an ONNX model, as a function from a batch to the output to report."""

    #: The shape of the model's input.
    shape: Sequence[int]
    run: Callable[[Array], Array]
    output: str
    detects: bool


def _net_runner(net: Net, size: str, chosen: str) -> _Runner:
    shape, (blob, detects) = net_picture_shape(net, size), _result(net, chosen)

    def run(batch: Array) -> Array:
        net.blobs[net.inputs[0]].data_storage.write(batch)
        return net.forward([blob])[blob]

    return _Runner(shape, run, blob, detects)


def _onnx_runner(path: str, size: str, chosen: str, precision: str) -> _Runner:
    model = onnx_files.loaded(path)
    shape, names = onnx_files.picture_shape(model, size), [y.name for y in model.outputs]
    if (name := chosen or names[0]) not in names or (names[1:] and not chosen):
        raise ArgumentError(f"the model has the outputs {names}", fix="name one with --blob")
    call = onnx_files.as_function(model, precision, {model.inputs[0].name: shape})
    dims = model.outputs[names.index(name)].shape or ()
    detects = len(dims) == 4 and (*dims[:2], dims[3]) == (1, 1, 7)  # DetectionOutput's shape
    return _Runner(shape, lambda batch: call(batch)[name], name, detects)


def _print(*lines: str) -> None:
    print(*map(printable, lines), sep="\n  ")


def _result(net: Net, chosen: str) -> tuple[str, bool]:
    """The blob to report, and whether it holds detections."""
    kinds = [(x.kind, top.name) for x in engine_of(net).layers for top in x.tops]
    detections = [name for kind, name in kinds if kind.detects]
    probabilities = [name for kind, name in kinds if kind.softmax and not kind.loss]
    for names in (detections, probabilities):
        if found := [name for name in names if name in net.outputs]:
            chosen = chosen or found[-1]
    if not chosen and len(net.outputs) != 1:
        message = f"the net has the outputs {net.outputs}, and none is a Softmax's"
        raise NetError(message, fix="name the one that has the scores with --blob")
    chosen = chosen or net.outputs[0]
    return chosen, chosen in detections


def _top_classes(blob: str, values: Array, names: dict[int, str], count: int) -> list[str]:
    if np.squeeze(values).ndim > 1:
        raise ShapeError(
            f"blob {blob!r} has shape {values.shape}, which is not one score for each class",
            fix="name another with --blob; predict is for classifiers and for DetectionOutput",
        )
    scores = values.ravel()
    best = np.argsort(-scores, kind="stable")[:count].tolist()
    return [f"{scores[label]:.4f}  {names.get(label, f'class {label}')}" for label in best]


def _boxes(values: Array, threshold: float, names: dict[int, str], rgb: Array) -> list[Detection]:
    rows, (height, width) = values.reshape(-1, 7), rgb.shape[:2]
    rows = rows[(rows[:, 1] >= 0) & (rows[:, 2] >= threshold) & np.isfinite(rows).all(1)]
    boxes = []
    for row in rows[np.argsort(-rows[:, 2], kind="stable")]:
        corners = np.rint(row[3:].reshape(2, 2) * [width, height]).clip(0, [width - 1, height - 1])
        left, top, right, bottom = map(int, np.sort(corners, 0).ravel())
        label = int(row[1])
        caption = f"{names.get(label, f'class {label}')} {row[2]:.2f}"
        boxes.append(Detection(label, caption, (left, top, right, bottom)))
    return boxes


def _read_labels(path: str) -> dict[int, str]:
    text = "\n".join(read_lines(path, "label file"))
    if re.search(r"(?m)^\s*item\s*:?\s*\{", text):
        items = parse_prototxt(text, caffe_pb2.LabelMap, path)[0].item
        return {item.label: item.display_name or item.name for item in items}
    lines = text.encode(errors="replace").decode().split("\n")
    return {label: line.strip() for label, line in enumerate(lines) if line.strip()}
