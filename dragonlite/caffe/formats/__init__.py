"""Caffe's files: prototxts and their upgrades, caffemodels and HDF5."""
