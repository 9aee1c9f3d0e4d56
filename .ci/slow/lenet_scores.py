"""Usage: lenet_scores.py MODULE OUTPUT

Saves the trained LeNet's scores for every test image. Real Caffe runs this on Python 3.7.
"""

import importlib
import sys

import numpy as np

module, output = sys.argv[1:]
caffe = importlib.import_module(module)
caffe.set_mode_cpu()
net = caffe.Net("examples/mnist/lenet.prototxt", caffe.TEST)
net.copy_from("examples/mnist/lenet_iter_10000.caffemodel")
images = np.load("test_images.npy").astype(np.float32) / 256
np.save(output, net.forward_all(blobs=["ip2"], data=images)["ip2"])
