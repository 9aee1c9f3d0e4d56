"""Train LeNet on Fashion-MNIST from Caffe's files, and report its accuracy on the test images."""

from __future__ import annotations

import argparse
import contextlib
import math
import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from idx import read_split

import dragonlite.caffe as caffe
from dragonlite.caffe.data import write_lmdb
from dragonlite.errors import Error

HERE = Path(__file__).resolve().parent
FULL_SET = Path("/usr/share/datasets/fashion-mnist")
REPORT_EVERY = 500


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    data = parser.add_mutually_exclusive_group()
    data.add_argument(
        "--full", action="store_true", help="use Debian's dataset-fashion-mnist, not the sample"
    )
    data.add_argument(
        "--data",
        type=Path,
        default=HERE / "sample",
        metavar="FOLDER",
        help="use the four IDX files (plain, .gz or .xz) in FOLDER",
    )
    parser.add_argument(
        "--iterations", type=int, metavar="N", help="default: 3000, or 10000 with --full"
    )
    parser.add_argument(
        "--work", type=Path, metavar="FOLDER", help="keep the databases and the weights in FOLDER"
    )
    arguments = parser.parse_args()
    if arguments.full:
        if not FULL_SET.is_dir():
            parser.error(f"{FULL_SET} is missing: run `apt-get install dataset-fashion-mnist`")
        arguments.data = FULL_SET
    if arguments.iterations is None:
        arguments.iterations = 10000 if arguments.full else 3000
    if arguments.iterations < 1:
        parser.error("--iterations must be at least 1")
    return arguments


def prepare(data: Path, work: Path) -> int:
    """Put the databases and the prototxts in `work`, and return the number of test images."""
    train_images, train_labels = read_split(data, "train")
    test_images, test_labels = read_split(data, "t10k")
    print(f"{len(train_images):,} training and {len(test_images):,} test images from {data}")
    work.mkdir(parents=True, exist_ok=True)
    write_lmdb(work / "train_lmdb", train_images, train_labels)
    write_lmdb(work / "test_lmdb", test_images, test_labels)
    for name in ("lenet.prototxt", "solver.prototxt"):
        with contextlib.suppress(shutil.SameFileError):
            shutil.copy(HERE / name, work / name)
    return len(test_images)


def train(iterations: int, test_count: int) -> None:
    solver = caffe.get_solver("solver.prototxt")
    # The loop below does the testing and the reporting, so the solver need not.
    solver.param.test_interval = solver.param.display = 0
    test_net = solver.test_nets[0]
    test_net.share_with(solver.net)
    test_batches = math.ceil(test_count / test_net.blobs["data"].shape[0])

    start = time.perf_counter()
    while solver.iter < iterations:
        solver.step(min(REPORT_EVERY, iterations - solver.iter))
        loss = float(solver.net.blobs["loss"].data)
        accuracy = np.mean([float(test_net.forward()["accuracy"]) for _ in range(test_batches)])
        print(
            f"iteration {solver.iter:>5}   loss {loss:.4f}   test accuracy {accuracy:.1%}"
            f"   {time.perf_counter() - start:.1f} s",
            flush=True,
        )
    solver.net.save("lenet.caffemodel")
    print(f"Final test accuracy: {accuracy:.1%}")


def main() -> None:
    arguments = parse_arguments()
    # Windows cannot delete a database that is still mapped.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
        work = arguments.work or Path(temporary)
        test_count = prepare(arguments.data, work)
        # Paths in a prototxt start from the working directory.
        with contextlib.chdir(work):
            train(arguments.iterations, test_count)
    if arguments.work:
        print(f"The weights are in {arguments.work / 'lenet.caffemodel'}")
        print("In that folder, `dragonlite train --solver solver.prototxt` trains the same net.")


if __name__ == "__main__":
    try:
        main()
    except (Error, OSError) as error:
        sys.exit(f"error: {error}")
