import pytest

from dragonlite.onnx import export


@pytest.fixture(autouse=True)
def _expect_the_reference(reference, monkeypatch):
    """Exported graphs are compared with NumPy, which needs no compiling."""
    monkeypatch.setenv("DRAGONLITE_DEVICE", "reference")


@pytest.fixture
def exported(tmp_path):
    """Exports a model, checks the file, and gives its session in ONNX Runtime."""
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1

    def session(model, **settings):
        path = tmp_path / "model.onnx"
        export(model, path, **settings)
        written = onnx.load(path)
        onnx.checker.check_model(written, full_check=True)
        assert [opset.domain for opset in written.opset_import] == [""]
        return runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    return session
