"""Compares dragonlite.dnn with OpenCV 4 on the trained nets of the zoo in sys.argv[1]."""

import sys

import cv2
from trained_nets import difference, trained_nets

from dragonlite import dnn

TOLERANCE = 1e-3


def results(module, prototxt, weights, inputs):
    net = module.readNetFromCaffe(prototxt, weights)
    for name, array in inputs.items():
        net.setInput(array, name)
    ends = net.getUnconnectedOutLayersNames()
    names = net.getLayerNames(), ends, net.getUnconnectedOutLayers().tolist()
    return names, [net.forward(), *net.forward(ends)]


failed = compared = 0
for entry, *arguments in trained_nets(sys.argv[1]):
    names, ours = results(dnn, *arguments)
    try:
        their_names, theirs = results(cv2.dnn, *arguments)
    except cv2.error:
        print(f"     {entry['id']}: runs, and OpenCV cannot run it")
        continue
    error = max(map(difference, ours, theirs))
    good = names == their_names and error <= TOLERANCE
    failed, compared = failed + (not good), compared + 1
    print(f"{'ok  ' if good else 'FAIL'} {entry['id']}: {error:.1e}", flush=True)
sys.exit(failed > 0 or not compared)
