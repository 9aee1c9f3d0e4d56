"""Usage: pycaffe_tests.py CAFFE_SOURCE

Runs the tests in python/caffe/test of a Caffe checkout on DragonLite.
"""

import os
import sys
import unittest
from pathlib import Path

import dragonlite.caffe

folder = Path(sys.argv[1]).resolve() / "python" / "caffe" / "test"
names = sorted(path.stem for path in folder.glob("test_*.py"))
os.environ.setdefault("GLOG_minloglevel", "2")
sys.dont_write_bytecode = True
# Caffe's own package comes first on the path, as it does in most scripts, and must lose.
sys.path[:0] = [str(folder), str(folder.parents[1])]
dragonlite.caffe.install()

# The tests use names that Python 3.12 removed.
unittest.TestCase.assertEquals = unittest.TestCase.assertEqual
unittest.TestCase.assertRaisesRegexp = unittest.TestCase.assertRaisesRegex

result = unittest.TextTestRunner().run(unittest.defaultTestLoader.loadTestsFromNames(names))
# A test skips itself if a layer type is missing.
sys.exit(not result.wasSuccessful() or not result.testsRun or bool(result.skipped))
