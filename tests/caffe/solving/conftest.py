import pytest

from tests.support.runs import write_data


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working directory, with data for every source."""
    monkeypatch.chdir(tmp_path)
    write_data(tmp_path)
    return tmp_path
