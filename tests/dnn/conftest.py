import pytest


@pytest.fixture(autouse=True)
def _quick_device(monkeypatch):
    """Most of these tests are of the interface, and need not wait for kernels to compile."""
    monkeypatch.setenv("DRAGONLITE_DEVICE", "reference")


@pytest.fixture
def cv2():
    return pytest.importorskip("cv2")


@pytest.fixture
def opencv4(cv2):
    if not cv2.__version__.startswith("4."):
        pytest.skip("only OpenCV 4 reads Caffe nets")
    return cv2
