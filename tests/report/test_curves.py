import math
import sys
from xml.etree import ElementTree

import pytest

import dragonlite as dg
from dragonlite.report.curves import plot_runs
from dragonlite.report.logs import read_run

# In the forms of Caffe 1.0 and of its older releases, and then resumed from iteration 10.
LOG = """\
I0101 10:00:00.1  7 solver.cpp:330] Iteration 0, Testing net (#0)
I0101 10:00:00.2  7 solver.cpp:397]     Test net output #0: top-1 = 0.1
I0101 10:00:00.2  7 solver.cpp:330] Iteration 0, Testing net (#1)
I0101 10:00:00.2  7 solver.cpp:397]     Test net output #0: top-1 = 0.2
I0101 10:00:00.2  7 solver.cpp:397]     Test net output #1: top-1 = 0.9
I0101 10:00:00.3  7 solver.cpp:218] Iteration 0 (-nan iter/s, 0.1s/10 iters), loss = 2.5
I0101 10:00:00.3  7 solver.cpp:237]     Train net output #0: loss = 2.4 (* 1 = 2.4 loss)
I0101 10:00:00.3  7 sgd_solver.cpp:105] Iteration 0, lr = 1e-05
I0101 10:00:00.4  7 solver.cpp:218] Iteration 10, loss = 7
I0101 10:00:00.5  7 solver.cpp:218] Iteration 10, loss = 1.5
I0101 10:00:00.6  7 solver.cpp:218] Iteration 20, loss = inf
"""


def run_of(text, tmp_path):
    (tmp_path / "run").write_text(text)
    return read_run(str(tmp_path / "run"))


def test_caffes_log(tmp_path):
    assert run_of(LOG, tmp_path).curves == {
        ("top-1", "test"): {0: 0.1},
        ("top-1", "test #1"): {0: 0.2},
        ("loss", "train"): {0: 2.5, 10: 1.5, 20: math.inf},
        ("lr", "train"): {0: 1e-5},
    }


def test_a_metric_loggers_file(tmp_path):
    names, path = ["batch", "epoch", "train_loss", "val_loss", "note"], tmp_path / "log.csv"
    with dg.train.MetricLogger(names, ["%s"] * 5, path) as logger:
        logger.log(batch=9, epoch=1, train_loss=2, val_loss=3, note="a")
        logger.log(batch=9, epoch=2, train_loss=1, val_loss="", note="b")
    curves = {("loss", "train"): {1: 2, 2: 1}, ("loss", "val"): {1: 3}}
    assert read_run(str(path)) == ("epoch", curves)


@pytest.mark.parametrize("text", ["some words\nand more\n", "\n", "a,b\n", "\0\1\2"])
def test_a_file_with_no_figures(text, tmp_path):
    with pytest.raises(dg.Error, match="has no training figures"):
        run_of(text, tmp_path)


def test_runs_share_panels_and_their_names_stay_text(tmp_path):
    runs = {"_a $\\frac$ <b>": run_of(LOG, tmp_path), "b": run_of("loss\n900\n1\n", tmp_path)}
    plot_runs(runs, str(tmp_path / "out.svg"))
    words = [x.text for x in ElementTree.parse(tmp_path / "out.svg").iterfind(".//{*}text")]
    titles = ["loss", "top-1", "learning rate"]
    assert [word for word in words if word in titles] == titles
    assert {*runs, "test #1", "not finite", "100"} <= set(words)


def test_a_missing_package_gives_the_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[plot\]"'):
        plot_runs({"a": run_of(LOG, tmp_path)}, str(tmp_path / "out.png"))


@pytest.mark.parametrize(
    "text",
    [
        "sep=;\nIter;Loss\n0;2,5\n1.000;1,25\n",
        'Run 7\n\n,,\n,"iter", Loss,\n,0,2.5,\n \n,"1,000",125%,\n',
        "iter\tLoss\n0\t2.5\n1000\t9\niter\tLoss\n1 000\t1.25\n",
        "#Iters   Loss\n0   2.5\n# resumed\n1000   1.25e0\n",
        ",step,Loss\n0,0,2.5\n1,500,n/a\n2,1000.0,1.25\n",
        "| epoch | Loss |\n|---|---|\n| 0 | 2.5 |\n| 1000 | 1.25 |\n",
    ],
)
def test_tables_as_people_save_them(text, tmp_path):
    assert run_of(text, tmp_path).curves == {("Loss", "train"): {0: 2.5, 1000: 1.25}}


def test_rows_that_share_a_step_are_all_kept(tmp_path):
    run = run_of("iter,phase,loss\n5,train,1\n5,test,2\n", tmp_path)
    assert run.curves == {("loss", "train"): {5: 1}, ("loss", "test"): {5: 2}}
    run = run_of("epoch,step,loss\n0,0,4\n0,1,3\n1,0,2\n1,1,1\n", tmp_path)
    assert run == ("row", {("loss", "train"): {0: 4, 1: 3, 2: 2, 3: 1}})


def test_doubtful_cells_are_named(tmp_path):
    with pytest.raises(dg.Error, match="run:2: the comma in '1,250'"):
        run_of("iter;loss\n0;1,250\n", tmp_path)
    with pytest.warns(UserWarning, match="run:3: '#DIV/0!' in column 'loss'"):
        assert run_of("iter,loss\n0,1\n1,#DIV/0!\n", tmp_path).curves == {("loss", "train"): {0: 1}}
