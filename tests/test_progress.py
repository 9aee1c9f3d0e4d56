import io
import itertools
import os
import re
import subprocess
import sys

import pytest

from dragonlite.base import progress, terminal

ERASE_LINE, HIDE_CURSOR, SHOW_CURSOR = "\x1b[2K", "\x1b[?25l", "\x1b[?25h"


@pytest.fixture(autouse=True)
def _new_console():
    """A console learns what its terminal can do when it is made."""
    terminal.console.cache_clear()
    yield
    terminal.console.cache_clear()


@pytest.fixture
def slow(monkeypatch):
    """Each item takes a second."""
    monkeypatch.setattr(progress, "monotonic", itertools.count().__next__)
    monkeypatch.setenv("TERM", "xterm")


def shown_on_a_terminal(monkeypatch, job):
    pty = pytest.importorskip("pty")
    pytest.importorskip("rich")
    screen, device = pty.openpty()
    with open(device, "w") as stream, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stream)
        patch.setattr(sys, "__stderr__", stream)
        job()
        print("end", file=stream, flush=True)
        text = ""
        while "end" not in text:
            text += os.read(screen, 4096).decode()
    os.close(screen)
    return text.partition("end")[0]


def plain(text):
    return re.sub(r"\x1b\[[\d;?]*[A-Za-z]", "", text)


def assert_erased(text):
    assert text.endswith(ERASE_LINE)
    assert text.count(HIDE_CURSOR) == text.count(SHOW_CURSOR)


@pytest.mark.usefixtures("slow")
def test_a_long_job_shows_a_line_and_erases_it(monkeypatch):
    text = shown_on_a_terminal(monkeypatch, lambda: list(progress.tracked("abcd", "Reading [b]")))
    assert re.search(r"Reading \[b\] .* 1/4 ", plain(text))
    assert_erased(text)


@pytest.mark.usefixtures("slow")
def test_a_job_that_fails_erases_its_line(monkeypatch):
    def job():
        with pytest.raises(ZeroDivisionError):
            for number in progress.tracked(iter([2, 1, 0]), "Dividing"):
                print(2 // number, "is the answer", file=sys.stderr)

    text = shown_on_a_terminal(monkeypatch, job)
    assert f"{ERASE_LINE}2 is the answer" in text
    assert_erased(text)


@pytest.mark.usefixtures("slow")
def test_a_job_of_one_call_shows_its_name_meanwhile(monkeypatch):
    job = progress.waiting("Compiling")(lambda: print("busy", file=sys.stderr))
    text = shown_on_a_terminal(monkeypatch, job)
    assert plain(text).split()[:2] == ["Compiling", "busy"]
    assert_erased(text)


def test_a_short_job_shows_nothing(monkeypatch):
    monkeypatch.setattr(progress, "monotonic", float)
    assert shown_on_a_terminal(monkeypatch, lambda: list(progress.tracked("ab", "Reading"))) == ""


@pytest.mark.usefixtures("slow")
def test_a_pipe_sees_nothing(monkeypatch):
    pipe = io.StringIO()
    monkeypatch.setattr(sys, "stderr", pipe)
    monkeypatch.setattr(sys, "__stderr__", pipe)
    assert list(progress.tracked(iter("ab"), "Reading")) == ["a", "b"]
    assert pipe.getvalue() == ""


@pytest.mark.usefixtures("slow")
def test_compiling_shows_progress(monkeypatch):
    import dragonlite as dg

    with dg.device_scope("cpu"):
        x = dg.Tensor("x", (2,)).Variable()
        function = dg.function(x, x + 1)
    assert "Tracing kernels " in shown_on_a_terminal(monkeypatch, lambda: function([1, 2]))


def test_a_process_that_shows_nothing_does_not_import_rich(pytestconfig):
    pytest.importorskip("typer")
    script = """
import sys
import dragonlite as dg
import dragonlite.cli.app
x = dg.Tensor("x", (2,)).Variable()
dg.function(x, x + 1)([1, 2])
assert "rich" not in sys.modules
"""
    command = [sys.executable, "-c", script]
    subprocess.run(command, cwd=pytestconfig.rootpath, check=True, capture_output=True)
