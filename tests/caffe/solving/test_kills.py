"""`dragonlite train --resume` after real signals. DRAGONLITE_TEST_KILLS sets how many kills."""

import os
import random
import re
import signal

import pytest

from tests.support import runs

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")

KILLS = int(os.environ.get("DRAGONLITE_TEST_KILLS", "2"))
# A run that is to be killed has no end, so that it cannot finish first on a busy machine.
ENDLESS = 10**9
FLAGS = "--resume", "--keep_last=2", "--keep_best=loss"


def test_kills_at_random_moments_change_no_bit(tmp_path):
    broken, straight = tmp_path / "broken", tmp_path / "straight"
    runs.write_run(broken, ENDLESS, snapshot=1)
    log, moments = "", random.Random(0)
    for _ in range(KILLS):
        process = runs.start_training(broken, *FLAGS)
        log += runs.kill_after(process, "Snapshotting to .*_iter_", moments.uniform(0, 0.1))

    with runs.start_training(broken, *FLAGS) as process:
        try:
            log += runs.read_until(process, "Snapshotting to .*_iter_")
            process.terminate()
            log += process.stdout.read()
            assert process.wait(runs.PATIENCE) == 128 + signal.SIGTERM, log
        finally:
            process.kill()

    reached = int(re.findall(r"run_iter_(\d+)\.solverstate", log)[-1])
    for folder in (broken, straight):
        runs.write_run(folder, reached + 20, snapshot=1)
    last = runs.finish(runs.start_training(broken, *FLAGS))
    assert f"Resuming from run_iter_{reached}.solverstate" in last
    expected = runs.finish(runs.start_training(straight, *FLAGS))
    assert "starts afresh" in expected
    assert runs.results(log + last) == runs.results(expected) != set()
    assert runs.snapshot_files(broken) == runs.snapshot_files(straight) != {}
