"""Host-side sources of batches for the data layers. lmdb, h5py and Pillow load on first use."""

from dragonlite.caffe.data.hdf5 import Hdf5Source
from dragonlite.caffe.data.lmdb import LmdbSource, write_lmdb
from dragonlite.caffe.data.memory import MemorySource
from dragonlite.caffe.data.prefetch import Prefetcher
from dragonlite.caffe.data.source import Batch, BatchSource

__all__ = [
    "Batch",
    "BatchSource",
    "Hdf5Source",
    "LmdbSource",
    "MemorySource",
    "Prefetcher",
    "write_lmdb",
]
