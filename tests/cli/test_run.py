"""`dragonlite run`, against Python's own way of starting a script."""

import subprocess
import sys

import pytest

SHOW = """import sys
print(sys.argv, sys.path[0], __name__, __file__, __package__)
print(vars(sys.modules["__main__"]) is globals())
sys.exit(3)
"""

FAMILY = """import multiprocessing, subprocess, sys
sys.path.insert(0, "other")
import caffe, caffe.io, caffe.proto.caffe_pb2 as messages
from caffe import layers as L
from caffe.pycaffe import Net

def report():
    print(caffe.__name__, caffe.io.__name__, messages.TEST, L.ReLU().fn.type_name, flush=True)

if __name__ == "__main__":
    assert Net is caffe.Net is sys.modules["dragonlite.caffe"].Net
    report()
    child = multiprocessing.get_context("spawn").Process(target=report)
    child.start()
    child.join()
    subprocess.run([sys.executable, "-c", "import caffe.io; print(caffe.io.__name__)"], cwd="other")
"""


def write(project, **files):
    for name, text in files.items():
        path = project.folder.joinpath(*name.split("__", 1)).with_suffix(".py")
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)


@pytest.mark.parametrize("target", ["tools/show.py", "-m tools.show", "-mtools", "tools"])
def test_a_script_sees_what_python_gives_it(project, target):
    write(project, tools__show=SHOW, tools____main__=SHOW)
    words = [*target.split(), "-solver", "--help", "--", "a b"]
    python = subprocess.run(
        [sys.executable, *words], cwd=project.folder, capture_output=True, text=True
    )
    ours = project.run("run", *words)
    assert (ours.returncode, ours.stdout, ours.stderr) == (3, python.stdout, "")


def test_ours_wins_over_another_caffe_in_children_too(project):
    write(project, family=FAMILY, other__caffe="raise SystemExit('the other caffe')")
    result = project.run("run", "family.py")
    ours = "dragonlite.caffe dragonlite.caffe.io 1 ReLU\n"
    assert (result.stdout, result.stderr) == (f"{ours}{ours}dragonlite.caffe.io\n", "")


def test_a_python_2_import_gets_its_remedy_below_the_scripts_own_traceback(project):
    write(project, script="import old\n", old="x = 1\nprint x\n")
    result = project.run("run", "script.py")
    assert result.returncode == 1
    assert result.stderr.splitlines()[1].endswith('script.py", line 1, in <module>')
    assert (
        "old.py looks like Python 2, and DragonLite needs Python 3: write print(" in result.stderr
    )


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("scrip.py", "did you mean 'script.py'?"),
        ("-m absent.module", "there is no module 'absent.module'"),
        ("train.sh", "link build/tools/caffe"),
        ("-u script.py", "names no script or module"),
    ],
)
def test_nothing_to_run(project, words, complaint):
    write(project, script="")
    result = project.run("run", *words.split())
    assert result.returncode == 1
    assert complaint in result.stderr
    assert "Traceback" not in result.stderr
