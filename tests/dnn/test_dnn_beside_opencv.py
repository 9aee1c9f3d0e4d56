"""What changes when OpenCV is installed, is missing, or has no Caffe importer."""

import subprocess
import sys

import pytest

from dragonlite import dnn
from dragonlite.errors import Error


def test_names_that_we_lack_are_opencvs(cv2):
    assert dnn.NMSBoxes is cv2.dnn.NMSBoxes
    with pytest.raises(AttributeError, match=r"neither dragonlite\.dnn nor"):
        dnn.readNetFromNothing()


def test_the_constants_are_opencvs(opencv4):
    shared = dnn.constants.NAMES.keys() & vars(opencv4.dnn).keys()
    assert len(shared) > 10
    assert {x: getattr(dnn, x) for x in shared} == {x: getattr(opencv4.dnn, x) for x in shared}


def test_another_frameworks_file_goes_to_opencv(cv2, tmp_path):
    with pytest.raises(cv2.error, match="ONNX") as caught:
        dnn.readNet(str(tmp_path / "missing.onnx"))
    assert not isinstance(caught.value, Error)


def test_our_errors_are_opencvs_too(cv2, tmp_path):
    with pytest.raises(cv2.error, match=r"missing\.prototxt") as caught:
        dnn.readNetFromCaffe(tmp_path / "missing.prototxt")
    assert isinstance(caught.value, Error)


def test_without_opencv_a_name_that_we_lack_says_what_to_install(monkeypatch):
    for name in ("cv2", "cv2.dnn"):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(AttributeError, match="pip install opencv"):
        dnn.NMSBoxes([], [], 0, 0)


def test_run_gives_an_importer_to_an_opencv_that_has_none(tmp_path):
    (tmp_path / "cv2.py").write_text("import types\ndnn = types.SimpleNamespace(readNet=None)\n")
    script = "import cv2\nprint(cv2.dnn.readNetFromCaffe.__module__, cv2.dnn.readNet.__module__)\n"
    (tmp_path / "script.py").write_text(script)
    command = [sys.executable, "-m", "dragonlite", "run", "script.py"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert result.stdout.split() == ["dragonlite.dnn.reading"] * 2, result.stderr
