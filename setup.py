"""Adds `python setup.py build_protos`, and bytecode for editable installs, to pyproject.toml.

The command's output is committed, so building or installing the package never needs protoc.
"""

from __future__ import annotations

import compileall
import importlib.util
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from setuptools import Command, setup
from setuptools.command.build_py import build_py
from setuptools.errors import ExecError

if TYPE_CHECKING:
    from google.protobuf.descriptor_pb2 import FileDescriptorSet

ROOT = Path(__file__).resolve().parent
PROTOS = ROOT / "protos"
DESCRIPTOR_SET = ROOT / "dragonlite" / "proto" / "schemas.binpb"


def compile_schemas() -> bytes:
    """The descriptor set of every schema in protos/."""
    if importlib.util.find_spec("grpc_tools") is None:
        raise ExecError("build_protos needs protoc: pip install grpcio-tools")
    schemas = sorted(path.name for path in PROTOS.glob("*.proto"))
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "schemas.binpb")
        protoc = [sys.executable, "-m", "grpc_tools.protoc"]
        options = [f"--proto_path={PROTOS}", f"--descriptor_set_out={output}"]
        if subprocess.run([*protoc, *options, *schemas]).returncode != 0:
            raise ExecError("protoc rejected the schemas in protos/")
        return output.read_bytes()


def parse_descriptors(serialized: bytes) -> FileDescriptorSet:
    """Versions of protoc may write one schema as different bytes; parsed, they are equal."""
    # Imported here because an isolated wheel build has no protobuf.
    from google.protobuf.descriptor_pb2 import FileDescriptorSet

    return FileDescriptorSet.FromString(serialized)


class BuildProtos(Command):
    description = "compile protos/*.proto into dragonlite/proto/schemas.binpb"
    user_options = [("check", None, "write nothing, and fail if the file is stale")]  # noqa: RUF012

    def initialize_options(self) -> None:
        self.check = False

    def finalize_options(self) -> None:
        """The one option is a flag, which needs no checking."""

    def run(self) -> None:
        fresh = compile_schemas()
        if not self.check:
            DESCRIPTOR_SET.write_bytes(fresh)
            return
        committed = DESCRIPTOR_SET.read_bytes() if DESCRIPTOR_SET.exists() else b""
        if parse_descriptors(committed) != parse_descriptors(fresh):
            raise ExecError(
                f"{DESCRIPTOR_SET.relative_to(ROOT)} is stale: run `python setup.py build_protos`"
            )


class BuildPy(build_py):
    def run(self) -> None:
        """pip compiles no bytecode for an editable install, and many containers never write it."""
        super().run()
        if self.editable_mode:
            compileall.compile_dir(ROOT / "dragonlite", quiet=2)


setup(cmdclass={"build_protos": BuildProtos, "build_py": BuildPy})
