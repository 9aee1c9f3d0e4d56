"""Usage: write_databases.py IDX_FOLDER

Writes the LMDBs where Caffe's MNIST example reads them, and the test set as .npy files.
"""

import sys
from pathlib import Path

import numpy as np
from idx import read_split

from dragonlite.caffe.data import write_lmdb

folder = Path(sys.argv[1])
write_lmdb("examples/mnist/mnist_train_lmdb", *read_split(folder, "train"))
images, labels = read_split(folder, "t10k")
write_lmdb("examples/mnist/mnist_test_lmdb", images, labels)
np.save("test_images.npy", images)
np.save("test_labels.npy", labels)
