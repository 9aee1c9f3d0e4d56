"""Compiling a net with the command, building it with the C compiler, and running that."""

import shutil
import subprocess

import numpy as np
import pytest

from dragonlite.cli.app import app

needs_cc = pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
STRICT = ["-Wall", "-Wextra", "-Wshadow", "-Wconversion", "-pedantic", "-Werror"]


def compile_to(folder, *arguments):
    app(["compile", *map(str, arguments), "-o", str(folder)], standalone_mode=False)


def build(folder, *sources, compiler=("cc", "-std=c99")):
    command = [*compiler, *STRICT, *map(str, sources), "-lm", "-lpthread", "-o", "program"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert not done.returncode, done.stderr


def run(folder, *arguments, given=b""):
    command = [folder / "program", *map(str, arguments)]
    return subprocess.run(command, cwd=folder, input=given, capture_output=True, timeout=120)


class Example:
    """The example of what `dragonlite compile` writes for these arguments."""

    def __init__(self, folder, *arguments):
        self.folder = folder
        compile_to(folder, *arguments)
        build(folder, "example.c", "net.o")

    def run(self, *arrays, weights="net.weights", passes=1):
        shapes = ["x".join(map(str, x.shape)) for x in arrays]
        given = b"".join(x.tobytes() for x in arrays)
        return run(self.folder, weights, *shapes, given=given * passes)

    def __call__(self, *arrays, dtype=np.float32):
        """All the outputs, end to end."""
        done = self.run(*arrays)
        assert not done.returncode, done.stderr.decode()
        return np.frombuffer(done.stdout, dtype)

    def complaint(self, *arrays, **options):
        done = self.run(*arrays, **options)
        assert (done.returncode, done.stdout) == (1, b"")
        return done.stderr.decode()
