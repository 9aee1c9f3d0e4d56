import pytest

from dragonlite.report.table import table


def test_columns_line_up_and_empty_ones_are_left_out():
    rows = [["卷积", "", "7"], ["[b]:cat:\n", "", "1,024"]]
    assert table(["Layer", "Notes", ">N"], rows) == [
        "Layer           N",
        "----------  -----",
        "卷积            7",
        "[b]:cat:\\n  1,024",
    ]


@pytest.mark.parametrize("term", ["xterm", "dumb"])
def test_no_cell_is_cut_or_wrapped(monkeypatch, term):
    for name, value in {"COLUMNS": "20", "TERM": term, "FORCE_COLOR": "1"}.items():
        monkeypatch.setenv(name, value)
    long = " ".join(["word"] * 100)
    assert table(["A", "B"], [[long, long]])[2:] == [f"{long}  {long}"]
