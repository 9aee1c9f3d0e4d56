"""Time a MobileNet-SSD training step against the same net and loss in PyTorch."""

from __future__ import annotations

import contextlib
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from timing import describe_machine, race
from torch import nn
from torch.nn import functional
from workloads import Blobs, Step

import dragonlite.caffe as caffe
from dragonlite.caffe.model_libs import ConvBNLayer, CreateMultiBoxHead, L, P

BATCH, SIDE, CLASSES, LEAST_RATIO = 8, 300, 21, 1.5
VARIANCES = [0.1, 0.1, 0.2, 0.2]


def body() -> list[tuple[int, int, int, int]]:
    """The outputs, kernel, stride and groups of each convolution."""
    found, channels = [(32, 3, 2, 1)], 32
    for outputs in (64, 128, 128, 256, 256, *[512] * 6, 1024, 1024):
        found += [
            (channels, 3, 2 if outputs > max(channels, 64) else 1, channels),
            (outputs, 1, 1, 1),
        ]
        channels = outputs
    for outputs in (512, 256, 256, 128):
        found += [(outputs // 2, 1, 1, 1), (outputs, 3, 2, 1)]
    return found


SOURCES = [22, 26, 28, 30, 32, 34]


def our_solver() -> caffe.Solver:
    net, last = caffe.NetSpec(), "data"
    net.data, net.label = L.Input(
        shape=[{"dim": [BATCH, 3, SIDE, SIDE]}, {"dim": [1, 1, 1, 8]}], ntop=2
    )
    for number, (outputs, kernel, stride, group) in enumerate(body()):
        ConvBNLayer(
            net, last, last := f"conv{number}", True, True, outputs, kernel, kernel // 2, stride
        )
        net.update(last, {"group": group, "weight_filler": {"type": "msra"}})
    sizes = [60, 105, 150, 195, 240, 285, 300]
    heads = CreateMultiBoxHead(
        net,
        num_classes=CLASSES,
        from_layers=[f"conv{n}" for n in SOURCES],
        use_batchnorm=False,
        min_sizes=sizes[:-1],
        max_sizes=[[], *sizes[2:]],
        aspect_ratios=[2, *[[2, 3]] * 5],
        prior_variance=VARIANCES,
        clip=False,
    )
    net.loss = L.MultiBoxLoss(
        *heads, net.label, num_classes=CLASSES, code_type=P.PriorBox.CENTER_SIZE
    )
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("net").write_text(str(net.to_proto()))
        Path("solver").write_text(
            'net: "net" base_lr: 0.001 momentum: 0.9 weight_decay: 0.0005 lr_policy: "fixed"'
        )
        return caffe.get_solver("solver")


def our_step(solver: caffe.Solver) -> Step:
    def step(batch: Blobs) -> Blobs:
        for name, values in batch.items():
            solver.net.blobs[name].reshape(*values.shape)
            solver.net.blobs[name].data[...] = values
        solver.step(1)
        return {"loss": solver.net.blobs["loss"].data.copy()}

    return step


def multibox_loss(
    offsets: torch.Tensor, scores: torch.Tensor, priors: torch.Tensor, rows: torch.Tensor
) -> torch.Tensor:
    labels, boxes = torch.zeros(scores.shape[:2], dtype=torch.long), torch.zeros_like(offsets)
    sizes = priors[:, 2:] - priors[:, :2]
    for image in range(len(scores)):
        own = rows[rows[:, 0] == image]
        low, high = own[:, None, 3:5], own[:, None, 5:7]
        shared = (
            (torch.minimum(high, priors[:, 2:]) - torch.maximum(low, priors[:, :2]))
            .clamp(0)
            .prod(2)
        )
        overlaps = shared / ((high - low).prod(2) + sizes.prod(1) - shared)
        best, nearest = overlaps.max(0)
        for _ in own:  # each object takes the best free prior
            row, prior = divmod(int(overlaps.argmax()), len(priors))
            best[prior], nearest[prior] = 1, row
            overlaps[row], overlaps[:, prior] = 0, 0
        labels[image], boxes[image] = own[nearest, 1] * (best >= 0.5), own[nearest, 3:7]
    shift = (boxes[..., :2] + boxes[..., 2:] - priors[:, :2] - priors[:, 2:]) / 2 / sizes
    targets = torch.cat(
        [shift, ((boxes[..., 2:] - boxes[..., :2]) / sizes).log()], 2
    ) / torch.tensor(VARIANCES)
    matched = labels > 0
    losses = functional.cross_entropy(
        scores.flatten(0, 1), labels.flatten(), reduction="none"
    ).view_as(labels)
    ranks = losses.detach().masked_fill(matched, -1).argsort(1, descending=True).argsort(1)
    counted = matched | (ranks < 3 * matched.sum(1, keepdim=True))
    box_loss = functional.smooth_l1_loss(offsets[matched], targets[matched], reduction="sum")
    return (box_loss + losses[counted].sum()) / matched.sum()


def torch_step(net: caffe.Net, layout: torch.memory_format) -> Step:
    def like(name: str, stride: int = 1, group: int = 1) -> nn.Conv2d:
        weight, *bias = (torch.tensor(blob.data) for blob in net.params[name])
        outputs, inputs, kernel, _ = weight.shape
        conv = nn.Conv2d(inputs * group, outputs, kernel, stride, kernel // 2, 1, group, bool(bias))
        conv.load_state_dict(dict(zip(["weight", "bias"], [weight, *bias], strict=False)))
        return conv

    units = nn.ModuleList(
        nn.Sequential(
            like(f"conv{n}", stride, group), nn.BatchNorm2d(outputs, 0.001), nn.ReLU(True)
        )
        for n, (outputs, _, stride, group) in enumerate(body())
    )
    heads = nn.ModuleDict(
        {f"{part}{n}": like(f"conv{n}_mbox_{part}") for part in ("loc", "conf") for n in SOURCES}
    )
    model = nn.ModuleList([units, heads]).to(memory_format=layout)
    sgd = torch.optim.SGD(model.parameters(), 0.001, 0.9, weight_decay=0.0005, fused=True)
    priors = torch.tensor(net.blobs["mbox_priorbox"].data[0, 0]).view(-1, 4)

    def step(batch: Blobs) -> Blobs:
        maps = [torch.from_numpy(batch["data"]).contiguous(memory_format=layout)]
        for unit in units:
            maps.append(unit(maps[-1]))
        offsets, scores = (
            torch.cat(
                [
                    heads[f"{part}{n}"](maps[n + 1]).permute(0, 2, 3, 1).reshape(BATCH, -1, width)
                    for n in SOURCES
                ],
                1,
            )
            for part, width in (("loc", 4), ("conf", CLASSES))
        )
        loss = multibox_loss(offsets, scores, priors, torch.from_numpy(batch["label"][0, 0]))
        sgd.zero_grad()
        loss.backward()
        sgd.step()
        return {"loss": loss.detach().numpy()}

    return step


def random_batch(rng: np.random.Generator) -> Blobs:
    """Each image has one to four objects, so the labels' shape changes from step to step."""
    rows = []
    for image in np.repeat(range(BATCH), rng.integers(1, 5, BATCH)):
        corner = rng.uniform(0, 0.5, 2)
        rows.append(
            [image, rng.integers(1, CLASSES), 0, *corner, *corner + rng.uniform(0.1, 0.5, 2), 0]
        )
    return {
        "data": rng.standard_normal((BATCH, 3, SIDE, SIDE), np.float32),
        "label": np.float32([[rows]]),
    }


def main() -> int:
    print(describe_machine(["dragonlite", "torch"]))
    rng, solver = np.random.default_rng(0), our_solver()
    batches = [random_batch(rng) for _ in range(4)]
    solver.net.forward(end="mbox_priorbox")
    steps = {
        "torch-nchw": torch_step(solver.net, torch.contiguous_format),
        "torch-nhwc": torch_step(solver.net, torch.channels_last),
        "dragonlite": our_step(solver),
    }
    return int(not race(steps, batches, LEAST_RATIO))


if __name__ == "__main__":
    sys.exit(main())
