"""Caffe's forks, each in a module that is imported only when a net needs it.

`formats/dialects/index.py` says which has which layer types.
"""
