"""A pytest plugin for a machine with only NumPy, protobuf, llvmlite, CuPy, pytest and PyTorch.

It skips what needs another package, and `--shard=I/N` takes the place of xdist.
"""

from contextlib import contextmanager

import pytest

OPTIONAL = {
    *("hypothesis", "typer", "rich", "lmdb", "h5py", "PIL", "skimage", "scipy", "matplotlib"),
    *("onnx", "onnxruntime", "plyvel", "mpi4py", "cv2"),
}


def pytest_addoption(parser):
    parser.addoption("--shard", default="0/1", metavar="I/N", help="every Nth test, from the Ith")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    first, step = map(int, config.getoption("shard").split("/"))
    items[:] = items[first::step]


def _missing_package(error):
    while error is not None:
        if isinstance(error, ModuleNotFoundError) and str(error.name).split(".")[0] in OPTIONAL:
            return error.name
        error = error.__cause__ or error.__context__
    return None


@contextmanager
def _skipping_missing_packages():
    try:
        yield
    except Exception as error:
        if package := _missing_package(error):
            pytest.skip(f"needs {package}")
        raise


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    if report.failed and (package := _missing_package(report.call.excinfo.value)):
        report.outcome, report.longrepr = "skipped", (str(collector.path), 1, f"needs {package}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup():
    with _skipping_missing_packages():
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    with _skipping_missing_packages():
        return (yield)
