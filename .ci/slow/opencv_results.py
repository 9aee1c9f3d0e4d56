"""Compares dragonlite.dnn with OpenCV 4 on the trained nets of the zoo in sys.argv[1]."""

import sys

import cv2
import numpy as np
from trained_nets import trained_nets

from dragonlite import dnn

TOLERANCE = 1e-3


def results(module, prototxt, weights, inputs):
    net = module.readNetFromCaffe(prototxt, weights)
    for name, array in inputs.items():
        net.setInput(array, name)
    ends = net.getUnconnectedOutLayersNames()
    names = net.getLayerNames(), ends, net.getUnconnectedOutLayers().tolist()
    return names, [net.forward(), *net.forward(ends)]


def difference(ours, theirs):
    if ours.shape != theirs.shape:
        return np.inf
    if ours.shape[:2] + ours.shape[3:] == (1, 1, 7):
        # Boxes whose scores tie to rounding may swap, so each row meets its nearest.
        gaps = np.abs(ours[0, 0, :, None] - theirs[0, 0]).max(2)
        scores = np.abs(ours[..., :3] - theirs[..., :3]).max()
        return max(gaps.min(0).max(), gaps.min(1).max(), scores)
    return np.abs(ours - theirs).max() / np.abs(theirs).max()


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
