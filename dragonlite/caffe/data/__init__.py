"""Host-side sources of batches for the data layers. Their libraries load on first use."""

from dragonlite.caffe.data.database import DatabaseSource
from dragonlite.caffe.data.hdf5 import Hdf5Source
from dragonlite.caffe.data.image_files import ImageFileSource
from dragonlite.caffe.data.memory import MemorySource
from dragonlite.caffe.data.prefetch import Prefetcher
from dragonlite.caffe.data.source import Batch, BatchSource
from dragonlite.caffe.data.windows import WindowSource
from dragonlite.caffe.data.writing import write_lmdb

__all__ = [
    "Batch",
    "BatchSource",
    "DatabaseSource",
    "Hdf5Source",
    "ImageFileSource",
    "MemorySource",
    "Prefetcher",
    "WindowSource",
    "write_lmdb",
]
