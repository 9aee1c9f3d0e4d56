import io
import itertools
import os
import sys

import pytest

from dragonlite.base import progress


@pytest.fixture
def slow(monkeypatch):
    """Each item takes a second."""
    monkeypatch.setattr(progress, "monotonic", itertools.count().__next__)
    monkeypatch.setenv("TERM", "xterm")


def shown_on_a_terminal(monkeypatch, job):
    pty = pytest.importorskip("pty")
    screen, terminal = pty.openpty()
    with open(terminal, "w") as stream, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stream)
        patch.setattr(sys, "__stderr__", stream)
        job()
        print("end", file=stream, flush=True)
        text = ""
        while "end" not in text:
            text += os.read(screen, 4096).decode()
    os.close(screen)
    return text.partition("end")[0]


@pytest.mark.usefixtures("slow")
def test_a_long_job_shows_a_line_and_erases_it(monkeypatch):
    text = shown_on_a_terminal(monkeypatch, lambda: list(progress.tracked("abcd", "Reading")))
    assert "Reading  [#####---------------]  1/4  3 s left" in text
    assert text.endswith("\r\x1b[K\r")


@pytest.mark.usefixtures("slow")
def test_a_job_of_one_call_shows_its_name_meanwhile(monkeypatch):
    job = progress.waiting("Compiling")(lambda: print("busy", end="", file=sys.stderr))
    assert shown_on_a_terminal(monkeypatch, job) == "\r\x1b[KCompiling\rbusy\r\x1b[K\r"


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
    assert "Compiling  [" in shown_on_a_terminal(monkeypatch, lambda: function([1, 2]))
