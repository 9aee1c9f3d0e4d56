"""The kernel cache. tests/backends/test_cpu_process.py has it serve and heal whole processes."""

import errno
import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
import xxhash

from dragonlite.backends.cpu.codegen.llvm import compile_object, host
from dragonlite.backends.cpu.codegen.printer import KERNEL_NAME
from dragonlite.base import cache_files as cache
from dragonlite.errors import ArgumentError

VERSION_2 = (b"DragonLite cache\2\0\0\0" + xxhash.xxh3_128_digest(b"key\0code")).ljust(
    64, b"\0"
) + b"code"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("DRAGONLITE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / f"cpu-{os.geteuid()}"


def test_a_stored_entry_of_version_2(folder):
    cache.save("key", [b"code"])
    assert (folder / "key.entry").read_bytes() == VERSION_2
    assert cache.load("key") == b"code"


def test_any_damage_or_another_version_is_a_miss(folder):
    cache.save("key", [b"code"])
    for at in range(len(VERSION_2)):
        for bad in (
            VERSION_2[:at],
            VERSION_2[:at] + bytes([VERSION_2[at] ^ 3]) + VERSION_2[at + 1 :],
        ):
            (folder / "key.entry").write_bytes(bad)
            assert cache.load("key") is None
    (folder / "other.entry").write_bytes(VERSION_2)
    assert cache.load("other") is None


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo])
def test_an_entry_that_is_no_file_is_a_miss(folder, make):
    cache.save("other", [b""])
    make(folder / "key.entry")
    assert cache.load("key") is None
    cache.save("key", [b"code"])
    assert sorted(os.listdir(folder)) == ["key.entry", "other.entry"]


def test_writers_and_trimmers_at_once_never_show_half_an_entry(monkeypatch):
    monkeypatch.setenv("DRAGONLITE_CACHE_LIMIT", "1M")
    contents = [bytes([number]) * (100_000 + number) for number in range(4)]

    def work(content):
        seen = set()
        for turn in range(40):
            cache.save(f"key{turn % 12}", [content])
            found = cache.load(f"key{turn % 12}")
            seen.add(found and bytes(found))
        return seen

    with ThreadPoolExecutor(4) as pool:
        seen = set().union(*pool.map(work, contents))
    assert set() < seen - {None} <= set(contents)


@pytest.mark.parametrize("difference", ["cpu", "features"])
def test_another_processor_has_entries_of_its_own(folder, difference):
    text = f"define void @{KERNEL_NAME}() {{ ret void }}"
    for _ in range(2):
        compile_object(text, host())
    assert len(os.listdir(folder)) == 1
    compile_object(text, host()._replace(**{difference: ""}))
    assert len(os.listdir(folder)) == 2


@pytest.mark.parametrize("call", ["open", "replace"])
def test_a_disk_that_takes_no_writes_still_serves(folder, monkeypatch, call):
    cache.save("key", [b"code"])
    real = os.open

    def refuse(*arguments, **options):  # permissions would not stop root
        if call == "open" and arguments[1:] and not arguments[1] & os.O_CREAT:
            return real(*arguments, **options)
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(os, call, refuse)
    monkeypatch.setattr(os, "utime", refuse)
    cache.save("other", [b"code"])
    assert cache.load("key") == b"code"
    assert os.listdir(folder) == ["key.entry"]


def test_the_least_recently_used_go_first(folder, monkeypatch):
    monkeypatch.setenv("DRAGONLITE_CACHE_LIMIT", "64K")
    cache.save("used", [b"code"])
    for name in ("killed.unfinished", "notes.txt"):
        (folder / name).write_bytes(b"?")
        os.utime(folder / name, (0, 0))
    for number in range(1, 40):
        cache.save(str(number), [bytes(8000)])
        os.utime(folder / f"{number}.entry", (number, number))
        os.utime(folder / "used.entry", (0, 0))
        assert cache.load("used") == b"code"
        assert sum(path.stat().st_size for path in folder.iterdir()) <= 64 << 10
    assert set(os.listdir(folder)) == {"notes.txt", "used.entry"} | {
        f"{number}.entry" for number in range(33, 40)
    }


def test_a_limit_of_0_turns_it_off(folder, monkeypatch):
    cache.save("key", [b"code"])
    monkeypatch.setenv("DRAGONLITE_CACHE_LIMIT", "0")
    cache.save("other", [b"code"])
    assert cache.load("key") is None
    assert os.listdir(folder) == ["key.entry"]
    monkeypatch.setenv("DRAGONLITE_CACHE_LIMIT", "plenty")
    with pytest.raises(ArgumentError, match="DRAGONLITE_CACHE_LIMIT is 'plenty'"):
        cache.load("key")


def test_it_is_private_whatever_the_umask(folder):
    before = os.umask(0)
    try:
        cache.save("key", [b"code"])
    finally:
        os.umask(before)
    modes = [stat.S_IMODE(x.stat().st_mode) for x in (folder.parent, folder, folder / "key.entry")]
    assert modes == [0o700, 0o700, 0o600]


@pytest.mark.parametrize("fault", ["mode", "owner"])
def test_a_folder_that_others_can_write_is_not_used(folder, monkeypatch, fault):
    cache.save("key", [b"code"])
    if fault == "mode":
        folder.chmod(0o777)
    else:
        stranger = os.geteuid() + 1
        folder = folder.rename(folder.with_name(f"cpu-{stranger}"))
        monkeypatch.setattr(os, "geteuid", lambda: stranger)
    with pytest.warns(UserWarning, match="other users can write to the kernel cache"):
        assert cache.load("key") is None
        cache.save("other", [b"code"])
    assert os.listdir(folder) == ["key.entry"]


def test_an_entry_that_others_can_write_is_a_miss(folder):
    cache.save("key", [b"code"])
    (folder / "key.entry").chmod(0o666)
    assert cache.load("key") is None
