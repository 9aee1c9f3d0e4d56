"""Drawings, tables, curves and traces. Nothing here knows of Caffe's nets."""
