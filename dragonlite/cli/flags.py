"""The flags that several subcommands share."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum, auto
from typing import Annotated

import typer

from dragonlite.caffe.formats.stated_fork import fork_scope
from dragonlite.graph.scopes import PRECISIONS, Mode, checked_precision, mode_scope


class Database(StrEnum):
    LMDB = auto()
    LEVELDB = auto()


class ApVersion(StrEnum):
    VOC07 = "11point"
    COCO = "101point"
    VOC12 = "MaxIntegral"
    INTEGRAL = "Integral"


class Phase(StrEnum):
    TRAIN = "TRAIN"
    TEST = "TEST"


def _checked_level(level: int | None) -> int | None:
    if level is not None and not -(2**31) <= level < 2**31:
        raise typer.BadParameter(f"{level} does not fit 32 bits")
    return level


# As in Caffe, an empty value is the same as no flag.
Gpu = Annotated[
    str, typer.Option(metavar="ID|all", help="Run on this GPU. It is an error if there is none.")
]
Precision = Annotated[
    str,
    typer.Option(metavar="NAME", help=f"How products may round: {', '.join(PRECISIONS)}."),
]
Fork = Annotated[
    str, typer.Option(metavar="NAME", help="Read the net as this fork of Caffe does, such as ssd.")
]
Weights = Annotated[
    str, typer.Option(metavar="A,B", help="Load these .caffemodel files, in order, by layer name.")
]
Level = Annotated[
    int | None,
    typer.Option(metavar="N", callback=_checked_level, help="The level for the layers' rules."),
]
Stages = Annotated[str, typer.Option(metavar="A,B", help="The stages for the layers' rules.")]
Backend = Annotated[Database, typer.Option(case_sensitive=False, help="The kind of database.")]


@contextmanager
def building_with(precision: str, fork: str = "") -> Iterator[None]:
    """The scope in which to make nets, for these values of `--precision` and `--fork`."""
    name = checked_precision(precision, "--precision") if precision else None
    with mode_scope(Mode(precision=name)), fork_scope(fork or None):
        yield


def comma_list(value: str) -> list[str]:
    return [item for part in value.split(",") if (item := part.strip())]
