"""Train a small classifier, fine-tune it as an SSD on generated pictures, and draw its boxes."""

import argparse
import contextlib
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from pictures import CLASSES, SIDE, classified, write_set
from PIL import Image, ImageDraw

import dragonlite.caffe as caffe
from dragonlite import train
from dragonlite.caffe.model_libs import (
    ConvBNLayer,
    CreateAnnotatedDataLayer,
    CreateMultiBoxHead,
    L,
    P,
)

MEAN, SCALE, TESTED = 110, 1 / 64, 100
PIXELS = {"mean_value": MEAN, "scale": SCALE, "resize_param": {"height": SIDE, "width": SIDE}}
AUGMENTATION = {
    "mirror": True,
    "distort_param": {"brightness_prob": 0.5, "brightness_delta": 24},
    "expand_param": {"prob": 0.3, "max_expand_ratio": 1.3},
    "emit_constraint": {"emit_type": "CENTER"},
}
CROPS = {
    "sampler": {"min_scale": 0.8},
    "sample_constraint": {"min_object_coverage": 0.9},
    "max_sample": 1,
}


def with_body(**tops):
    net, last = caffe.NetSpec(), "data"
    for name, top in tops.items():
        net[name] = top
    for number, (outputs, stride) in enumerate(
        [(16, 2), (32, 2), (48, 2), (48, 1), (64, 2), (64, 1)]
    ):
        ConvBNLayer(
            net,
            last,
            last := f"conv{number}",
            True,
            True,
            outputs,
            3,
            1,
            stride,
            moving_average_fraction=0.9,
        )
    return net


def classifier():
    data, label = L.Input(shape=[{"dim": [32, 3, 32, 32]}, {"dim": [32]}], ntop=2)
    net = with_body(data=data, label=label)
    net.scores = L.InnerProduct(net.conv5_relu, num_output=len(CLASSES))
    net.loss = L.SoftmaxWithLoss(net.scores, net.label)
    return net


def detector(training):
    data, label = CreateAnnotatedDataLayer(
        "train_lmdb" if training else "test_lmdb",
        16 if training else 10,
        train=training,
        transform_param=PIXELS | AUGMENTATION if training else PIXELS,
        batch_sampler=[{"max_sample": 1}, CROPS] if training else [],
    )
    net, classes = with_body(data=data, label=label), {"num_classes": len(CLASSES)}
    offsets, scores, priors = CreateMultiBoxHead(
        net,
        from_layers=["conv3", "conv5"],
        min_sizes=[18, 32],
        max_sizes=[32, 52],
        use_batchnorm=False,
        prior_variance=[0.1, 0.1, 0.2, 0.2],
        kernel_size=3,
        pad=1,
        **classes,
    )
    boxes = classes | {"code_type": P.PriorBox.CENTER_SIZE}
    if training:
        net.loss = L.MultiBoxLoss(offsets, scores, priors, label, **boxes)
        return net
    chances = L.Softmax(L.Reshape(scores, shape={"dim": [0, -1, len(CLASSES)]}), axis=2)
    net.found = L.DetectionOutput(
        offsets,
        L.Flatten(chances),
        priors,
        nms_param={"nms_threshold": 0.45},
        confidence_threshold=0.05,
        keep_top_k=20,
        **boxes,
    )
    net.mAP = L.DetectionEvaluate(net.found, label, **classes)
    return net


def solver_of(settings, **nets):
    for field, net in nets.items():
        Path(f"{field}.prototxt").write_text(str(net.to_proto()))
        settings += f' {field}: "{field}.prototxt"'
    Path("solver.prototxt").write_text(
        f"momentum: 0.9 weight_decay: 0.0005 random_seed: 1 {settings}"
    )
    return caffe.get_solver("solver.prototxt")


def with_boxes(net):
    """The test net's next batch of pictures side by side, with what it finds in them."""
    net.forward()
    pixels = np.concatenate(net.blobs["data"].data / SCALE + MEAN, 2)[::-1].transpose(1, 2, 0)
    sheet = Image.fromarray(pixels.round().astype(np.uint8))
    sheet = sheet.resize((2 * sheet.width, 2 * sheet.height))
    pen = ImageDraw.Draw(sheet)
    for image, label, score, *box in net.blobs["found"].data[0, 0]:
        if score > 0.5:
            corners = (np.add(box, [image, 0, image, 0]) * 2 * SIDE).tolist()
            pen.rectangle(corners, outline="yellow")
            pen.text(corners[:2], f" {CLASSES[int(label)]} {score:.2f}", "red")
    return sheet


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=1200, help="of the detector")
    iterations, rng = parser.parse_args().iterations, np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        # This stands in for a published model.
        first = solver_of('base_lr: 0.02 lr_policy: "fixed"', net=classifier())
        crops, labels = classified(3200, rng)
        train.run_data(
            first.net, first, train.Batcher((crops - MEAN) * SCALE, labels, 32), trainable=True
        )
        first.net.save("classifier.caffemodel")

        for name, count in ("train", 1000), ("test", TESTED):
            write_set(name, count, rng)
            flags = [
                "--anno_type=detection",
                "--label_type=txt",
                "./",
                f"{name}.txt",
                f"{name}_lmdb",
            ]
            subprocess.run(
                [sys.executable, "-m", "dragonlite", "convert_annoset", *flags], check=True
            )
        settings = f'base_lr: 0.01 lr_policy: "poly" power: 1 max_iter: {iterations} display: 200 '
        settings += (
            f"test_iter: {TESTED // 10} test_interval: "
            f"{max(iterations // 3, 1)} test_initialization: false "
        )
        settings += 'eval_type: "detection" ap_version: "11point" snapshot_after_train: false'
        solver = solver_of(settings, train_net=detector(True), test_net=detector(False))
        solver.net.copy_from("classifier.caffemodel")
        solver.solve()
        sheet = with_boxes(solver.test_nets[0])
    sheet.save("detections.png")
    print("Drew detections.png")


if __name__ == "__main__":
    main()
