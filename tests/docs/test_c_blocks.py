"""Builds and runs the C programs in docs/deploying.md."""

import re
from pathlib import Path

import pytest

from tests.support.deploy import FEATURES, saved
from tests.support.native import build, compile_to, needs_cc, run

PAGE = (Path(__file__).resolve().parents[2] / "docs/deploying.md").read_text(encoding="utf-8")
PROGRAMS = re.findall(r"^```c\n(.*?)^```$", PAGE, re.MULTILINE | re.DOTALL)


@needs_cc
@pytest.mark.parametrize("number", range(2))
def test_the_programs_run(tmp_path, number):
    compile_to(tmp_path, *saved(tmp_path, FEATURES)[1:])
    (tmp_path / "main.c").write_text(PROGRAMS[number])
    build(tmp_path, "main.c", "net.o")
    done = run(tmp_path)
    assert (done.returncode, done.stderr) == (0, b"")
    assert b"pool" in done.stdout
