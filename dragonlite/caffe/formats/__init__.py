"""Caffe's files: prototxts and their upgrades, caffemodels and HDF5."""

MAX_PROTOTXT_BYTES = 256 << 20  # a net of a thousand layers takes a thousandth of this
