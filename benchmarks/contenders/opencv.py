"""OpenCV 4's dnn module."""

from __future__ import annotations

import cv2
from workloads import Blobs, Step, Workload

from contenders.pycaffe import saved_weights


def build(workload: Workload) -> Step:
    ours, weights = saved_weights(workload)
    net, names = cv2.dnn.readNetFromCaffe(str(workload.prototxt), str(weights)), ours.outputs

    def step(batch: Blobs) -> Blobs:
        for name, values in batch.items():
            net.setInput(values, name)
        return dict(zip(names, net.forward(names), strict=True))

    return step
