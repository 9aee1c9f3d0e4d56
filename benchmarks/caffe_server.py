"""Runs steps in real Caffe for contenders/real_caffe.py. Its Python may be as old as 3.7."""

import pickle
import sys

import caffe
import numpy as np

definition, weights = sys.argv[1:]
solver = caffe.get_solver(definition) if definition.endswith("/solver.prototxt") else None
net = solver.net if solver else caffe.Net(definition, caffe.TEST)
net.copy_from(weights)

batches = {}
while sys.stdin.buffer.peek(1):
    key, new = pickle.load(sys.stdin.buffer)
    for name, (shape, data) in new.items():
        batches.setdefault(key, {})[name] = np.frombuffer(data, np.float32).reshape(shape)
    for name, values in batches.get(key, {}).items():
        net.blobs[name].reshape(*values.shape)
        net.blobs[name].data[...] = values
    if solver:
        solver.step(1)
    else:
        net.forward()
    pickle.dump({name: net.blobs[name].data.tobytes() for name in net.outputs}, sys.stdout.buffer)
    sys.stdout.buffer.flush()
