"""Where SSD's fork keeps the functions that write its training nets. Using one is an error."""

from typing import NoReturn

from dragonlite.caffe.formats.prototxt.foreign import SSD_TRAINING
from dragonlite.errors import Error


class _OutOfScopeError(Error, ImportError):
    """pycaffe without the fork raises ImportError."""


def __getattr__(name: str) -> NoReturn:
    if name.startswith("_") and name != "__all__":  # Python's own probes, such as __path__
        raise AttributeError(name)
    raise _OutOfScopeError(
        f"caffe.model_libs belongs to {SSD_TRAINING.name}", fix=SSD_TRAINING.advice
    )
