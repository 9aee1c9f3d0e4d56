"""`install()`, the names in the package, and the remedies for Python 2."""

import os
import subprocess
import sys

import pytest

import dragonlite.caffe as caffe
from dragonlite.caffe.compat.python2 import python2_remedy
from dragonlite.errors import ArgumentError

FACTORY_WINS = """
import dragonlite.caffe as ours
from dragonlite.caffe import layers as first
ours.install()
import caffe
from caffe import layers as second
from caffe.net_spec import layers as third
try:
    import caffe.layers
except ModuleNotFoundError as error:
    print(error)
import dragonlite.caffe.engine.registry
assert "ReLU" in caffe.layer_type_list()
assert caffe is ours and first is second is third is caffe.layers
print(caffe.layers.ReLU().to_proto().layer[0].type)
"""


@pytest.mark.parametrize(
    "start",
    ["", "from dragonlite.caffe.catalog import pooling", "import caffe; assert caffe.OTHER"],
)
def test_layers_is_the_factory_whatever_was_imported_first(tmp_path, pytestconfig, start):
    (tmp_path / "caffe.py").write_text("OTHER = True")
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(pytestconfig.rootpath)]))
    result = subprocess.run(
        [sys.executable, "-c", start + FACTORY_WINS],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert result.stdout.endswith("write `from caffe import layers`\nReLU\n"), result.stderr


def test_every_listed_name_resolves():
    for module in (caffe, caffe._caffe, caffe.pycaffe, caffe.io, caffe.proto.caffe_pb2):
        assert [name for name in module.__all__ if not hasattr(module, name)] == []
    assert set(caffe.__all__) <= set(dir(caffe))
    assert not hasattr(caffe, "Nett")
    with pytest.raises(AttributeError, match="did you mean 'NetParameter'"):
        caffe.proto.caffe_pb2.NetParameters()


def test_a_process_is_one_solver_until_told_otherwise():
    assert (caffe.solver_count(), caffe.solver_rank()) == (1, 0)
    with pytest.raises(ArgumentError, match="1 or more"):
        caffe.set_solver_count(0)


def test_the_timer_measures_from_its_first_start(monkeypatch):
    clock = iter([10.0, 10.25, 20.0, 20.5])
    monkeypatch.setattr("dragonlite.caffe.engine.timer._now", lambda: next(clock))
    timer = caffe.Timer()
    timer.start()
    timer.start()
    timer.stop()
    assert timer.ms == 250
    timer.start()
    assert timer.ms == timer.ms == 500


@pytest.mark.parametrize(
    ("code", "remedy"),
    [
        ("print 'a'", "write print(...)"),
        ("import sys; print >>sys.stderr, 2", "file=...)"),
        ("try: pass\nexcept ValueError, e: pass", "except Error as name"),
        ("raise ValueError, 'a'", "raise Error(message)"),
        ("mode = 0755", "0o755"),
        ("if 1:\n\tx = 1\n        y = 2", "spaces only"),
        ("xrange(3)", "use range for xrange"),
        ("import cPickle", "import pickle for cPickle"),
        ("{}.iteritems()", "use items()"),
        ("{}.keys()[0]", "list(mapping.keys())"),
        ("len(map(str, []))", "list(map(...))"),
        ("from itertools import izip", "the built-in zip"),
        ("x = (1", None),
        ("undefined", None),
        ("[].items()", None),
    ],
)
def test_signs_of_python_2(code, remedy):
    with pytest.raises((SyntaxError, NameError, ImportError, AttributeError, TypeError)) as caught:
        exec(compile(code, "old.py", "exec"), {})
    found = python2_remedy(caught.value)
    assert found is None if remedy is None else found.startswith("old.py ") and remedy in found
