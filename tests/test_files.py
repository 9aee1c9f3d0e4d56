import difflib
import io
import os
import pickle
import subprocess
import sys

import pytest

from dragonlite.base.files import atomic_write, decode_text, read_bytes
from dragonlite.base.staged_file import StagedFile
from dragonlite.caffe.data.source import naming
from dragonlite.errors import FileError


def test_the_old_file_stays_until_the_write_ends(tmp_path):
    path = tmp_path / "weights"
    path.write_bytes(b"old")
    with atomic_write(path) as file:
        file.write(b"new")
        file.flush()
        assert path.read_bytes() == b"old"
    assert path.read_bytes() == b"new"
    assert os.listdir(tmp_path) == ["weights"]


@pytest.mark.parametrize(
    ("failure", "raised"),
    [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(28, "No space left"), FileError)],
)
def test_a_failed_write_leaves_the_old_file_alone(tmp_path, failure, raised):
    path = tmp_path / "weights"
    path.write_bytes(b"old")
    with pytest.raises(raised), atomic_write(path) as file:
        file.write(b"half")
        raise failure
    assert path.read_bytes() == b"old"
    assert os.listdir(tmp_path) == ["weights"]


WRITER = """
import os, sys
from dragonlite.base.files import atomic_write
from dragonlite.base.temporary import temporary_name

with temporary_name("database") as folder, atomic_write("weights") as file:
    os.makedirs(os.path.join(folder, "tables"))
    file.write(b"theirs")
    print(flush=True)
    sys.stdin.read()
    assert os.listdir(folder) == ["tables"]
"""


@pytest.mark.parametrize("killed", [False, True])
def test_a_write_removes_what_dead_writers_left_and_nothing_else(tmp_path, killed):
    def write():
        with atomic_write(tmp_path / "mine") as file:
            file.write(b"mine")

    (tmp_path / ".dragonlite-notes.tmp").touch()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", WRITER], cwd=tmp_path, **pipes) as writer:
        writer.stdout.readline()
        during = set(os.listdir(tmp_path))
        write()
        assert set(os.listdir(tmp_path)) == during | {"mine"}
        if killed:
            writer.kill()
    write()
    finished = [] if killed else ["weights"]
    assert sorted(os.listdir(tmp_path)) == [".dragonlite-notes.tmp", "mine", *finished]
    assert killed or writer.returncode == 0


def test_a_large_folder_is_not_listed_for_each_write(tmp_path, monkeypatch):
    listings = []
    monkeypatch.setattr(os, "listdir", lambda folder: listings.append(folder) or ["x"] * 50_000)
    for _ in range(3):
        with atomic_write(tmp_path / "one more"):
            pass
    assert len(listings) == 1


def test_a_write_goes_through_a_link(tmp_path):
    (tmp_path / "latest").symlink_to("real")
    with atomic_write(tmp_path / "latest") as file:
        file.write(b"new")
    assert (tmp_path / "latest").is_symlink()
    assert (tmp_path / "real").read_bytes() == b"new"


@pytest.mark.parametrize(("name", "fact"), [("absent/x", "does not exist"), ("", "not a folder")])
def test_paths_that_cannot_be_written(tmp_path, name, fact):
    with pytest.raises(FileError, match=fact), atomic_write(tmp_path / name):
        pass


@pytest.mark.parametrize("text", ["a", "a.h5\n", "a/猫.png 1\n", "\x1b[2mI0101\x1b[0m\n"])
@pytest.mark.parametrize(
    "encoding",
    ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"],
)
def test_short_texts_in_each_encoding(text, encoding):
    assert decode_text(text.encode(encoding)) == text


@pytest.mark.parametrize("other", ["训练".encode("gbk"), "données".encode("cp1252")])
def test_bytes_that_are_not_utf_8_are_kept_beside_those_that_are(other):
    first, second = decode_text("猫.png\n".encode() + other).split("\n")
    assert first == "猫.png"
    assert second.encode("utf-8", "surrogateescape") == other


def test_wide_text_that_is_cut_short():
    assert decode_text("ab".encode("utf-16")[:-1]) == "a\ufffd"


def test_a_folder_cannot_be_read(tmp_path):
    with pytest.raises(FileError, match="a file inside it"):
        read_bytes(tmp_path, "prototxt")


def test_a_missing_file_is_compared_with_others_only_if_the_remedy_is_read(tmp_path, monkeypatch):
    for number in range(300):
        (tmp_path / f"{number:04}.JPEG").touch()
    compared, match = [], difflib.get_close_matches
    monkeypatch.setattr(
        difflib, "get_close_matches", lambda a, b, n: compared.extend(b) or match(a, b, n)
    )
    with pytest.raises(FileNotFoundError) as caught, naming("list.txt:1"):
        read_bytes(tmp_path / "0123.jpg", "image")
    assert not compared
    assert pickle.loads(pickle.dumps(caught.value)).fix == "did you mean '0123.JPEG'?"
    assert compared == ["0123.jpeg"]


def test_a_staged_file_acts_as_a_plain_one(tmp_path, rng):
    path, old = tmp_path / "file", rng.bytes(100)
    path.write_bytes(old)
    plain = io.BytesIO(old)
    with open(path, "r+b") as file:
        staged = StagedFile(file.fileno())
        for _ in range(40):
            place, piece = rng.integers(plain.seek(0, 2) + 9), rng.bytes(rng.integers(1, 30))
            for each in (plain, staged):
                each.seek(place)
                each.write(piece)
                each.seek(0)
            assert staged.read(len(plain.getvalue())) == plain.getvalue()
        assert path.read_bytes().startswith(old)
        staged.commit()
    assert path.read_bytes() == plain.getvalue()
