"""Runs numbered fuzz cases, and reports whatever comes out that is not a `dragonlite.Error`.

    python -m tests.fuzz.campaign SECONDS [FIRST_CASE]

SECONDS is processor time. With 0, only the first case runs, which repeats a failure.
"""

import collections
import contextlib
import faulthandler
import os
import random
import signal
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import dragonlite as dg
from tests.fuzz.targets import TARGETS, write_good_files

ENVIRONMENT = {"DRAGONLITE_PYTHON_LAYERS": "0", "DRAGONLITE_MEMORY_LIMIT": "64M"}
_SECONDS_A_CASE = 10


class Hang(BaseException):
    """No handler of ordinary exceptions may swallow it."""


def run_case(number):
    """Whether the case's input was accepted. Its number decides everything about it."""
    rng = random.Random(number)
    (target,) = rng.choices(list(TARGETS), list(TARGETS.values()))
    dg.set_random_seed(number)
    with warnings.catch_warnings(action="ignore"), dg.device_scope("reference"):
        try:
            target(rng)
        except dg.Error as error:
            str(error)
            return False
    return True


def _hang(signal_number, frame):
    raise Hang(f"the case took over {_SECONDS_A_CASE} s")


def _report(number, error):
    print(f"\nCase {number} failed:", "".join(traceback.format_exception(error, limit=-5)))
    with contextlib.suppress(OSError):
        print("The last prototxt:", *Path("case.prototxt").read_text("latin-1")[:1500].split())


def main(seconds, first):
    faulthandler.enable()
    signal.signal(signal.SIGPROF, _hang)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    write_good_files()
    outcomes, failures = collections.Counter(), collections.Counter()
    start, number = time.process_time(), first
    print(f"From case {first}. After a crash, {os.getcwd()}/number names the case.")
    with contextlib.suppress(KeyboardInterrupt):
        while number == first or time.process_time() - start < seconds:
            Path("number").write_text(f"{number} after {time.process_time() - start:.0f} s\n")
            signal.setitimer(signal.ITIMER_PROF, _SECONDS_A_CASE)
            try:
                outcomes[run_case(number)] += 1
            except (Exception, Hang) as error:
                frames = traceback.extract_tb(error.__traceback__)
                ours = [x for x in frames if f"dragonlite{os.sep}" in x.filename] or frames
                kind = type(error), ours[-1].filename, ours[-1].lineno
                if kind not in failures:
                    _report(number, error)
                failures[kind] += 1
            number += 1
    signal.setitimer(signal.ITIMER_PROF, 0)
    print(
        f"{number - first} cases in {time.process_time() - start:.0f} s of processor time: "
        f"{outcomes[True]} accepted, {outcomes[False]} refused, "
        f"{failures.total()} failed in {len(failures)} places"
    )
    return bool(failures)


if __name__ == "__main__":
    os.environ.update(ENVIRONMENT)
    first_case = int(sys.argv[2]) if sys.argv[2:] else random.randrange(2**31)
    with tempfile.TemporaryDirectory(prefix="fuzz-") as folder, contextlib.chdir(folder):
        failed = main(float(sys.argv[1]), first_case)
    sys.exit(failed)
