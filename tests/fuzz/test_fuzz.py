"""A seeded sample of what .ci/slow/fuzz runs."""

import collections

from tests.fuzz import campaign, targets


def test_nothing_but_our_errors_comes_out(tmp_path, monkeypatch, reference):
    monkeypatch.chdir(tmp_path)
    for name, value in campaign.ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    targets.write_good_files()
    accepted = collections.Counter(map(campaign.run_case, range(150)))
    # Damage that is always fatal, or never, would test little.
    assert min(accepted[True], accepted[False]) > 30
