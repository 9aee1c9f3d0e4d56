"""Turn the files of `compare.py --json` into a table and a chart of their medians."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from statistics import median

import matplotlib.pyplot as plt
import numpy as np
from contenders import SUBJECT

#: Each column's contenders, of which the faster counts, and its colour.
COLUMNS = {
    "DragonLite": ([SUBJECT], "#c0392b"),
    "PyTorch": (["torch-nchw", "torch-nhwc"], "#34495e"),
    "PyTorch compiled": (["torch-compile"], "#7f8c8d"),
    "ONNX Runtime": (["onnxruntime"], "#2980b9"),
    "OpenVINO": (["openvino"], "#8e44ad"),
    "OpenCV": (["opencv"], "#27ae60"),
    "Caffe": (["caffe"], "#d4a84b"),
}
Ratios = dict[str, float]


def columns_of(runs: list[dict]) -> Ratios:
    medians = {}
    for name, (contenders, _) in COLUMNS.items():
        raced = [[x for key, x in run["ratios"].items() if key in contenders] for run in runs]
        if any(raced):
            medians[name] = median(min(ratios) for ratios in raced if ratios)
    return medians


def narrow_cell(runs: list[dict]) -> str:
    """The time in a narrow precision, and the ratio of the fastest peer in that precision."""
    if not runs:
        return ""
    peers = [ratio for name, ratio in columns_of(runs).items() if name != "DragonLite"]
    return f"{median(run['seconds'] for run in runs) * 1e3:.3g} ms, {min(peers):.2f}"


def draw(rows: dict[str, Ratios], path: Path) -> None:
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9}
    figure, axes = plt.subplots(figsize=(9, 3.2), layout="constrained")
    bars = {}
    for place, ratios in enumerate(rows.values()):
        for slot, (name, ratio) in enumerate(ratios.items()):
            x = place + 0.125 * (slot - (len(ratios) - 1) / 2)
            bars[name] = axes.bar(x, 1 / ratio, 0.115, color=COLUMNS[name][1])
    axes.set_xticks(np.arange(len(rows)), [name.replace("-", "\n") for name in rows])
    axes.set_ylabel("Speed, as a share of DragonLite's")
    axes.spines[["top", "right"]].set_visible(False)
    names = [name for name in COLUMNS if name in bars]
    figure.legend(
        [bars[x] for x in names], names, loc="outside upper center", ncols=7, frameon=False
    )
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path)
    parser.add_argument("-o", "--output", type=Path, help="an SVG or PNG file for the chart")
    arguments = parser.parse_args()
    by_precision: dict[str, dict[str, list[dict]]] = {"float32": {}}
    for path in arguments.results:
        for name, result in json.loads(path.read_text()).items():
            by_precision.setdefault(result["precision"], {}).setdefault(name, []).append(result)
    runs = by_precision.pop("float32")
    rows = {name: columns_of(results) for name, results in runs.items()}
    peers = [x for x in COLUMNS if any(x in row for row in rows.values())][1:]
    print("| Workload | ms | Of the peak |", " | ".join([*peers, *by_precision]), "|")
    print("| --- " * (3 + len(peers) + len(by_precision)) + "|")
    for name, ratios in rows.items():
        seconds, share = (median(run[key] for run in runs[name]) for key in ("seconds", "share"))
        cells = [f"{ratios[peer]:.2f}" if peer in ratios else "" for peer in peers]
        cells += [narrow_cell(others.get(name, [])) for others in by_precision.values()]
        print(f"| `{name}` | {seconds * 1e3:.3g} | {share:.0%} |", " | ".join(cells), "|")
    if arguments.output:
        draw(rows, arguments.output)


if __name__ == "__main__":
    main()
