"""The real cuDNN must have an H100 plan for each pass of every convolution of the benchmark nets.

Run it under `CUDA_ON_HOST_CUDNN=1 tests/cuda_on_host/run`. It executes nothing.
"""

import itertools
import sys
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "benchmarks"))

import nets
from workloads import WORKLOADS, Workload

import dragonlite.caffe as caffe
from dragonlite.backends.cuda.backend import CudaBackend
from dragonlite.backends.cuda.libraries.problems import Convolution
from dragonlite.backends.cuda.library_ops import wants_channels_last
from dragonlite.backends.cuda.settings import Settings
from dragonlite.core.dtypes import FLOAT32
from dragonlite.core.narrow import HALVES

PASSES = ("forward", "data_grad", "filter_grad")
PRECISIONS = ("exact", "float32", "tf32", "bfloat16", "float16")


def convolutions(workload):
    net = caffe.Net(workload.prototxt, caffe.TRAIN if workload.trains else caffe.TEST)
    for layer in workload.layers():
        if layer.type in ("Convolution", "Deconvolution"):
            x, y = (tuple(net.blobs[names[0]].shape) for names in (layer.bottom, layer.top))
            x, y = (x, y) if layer.type == "Convolution" else (y, x)
            p, w = layer.convolution_param, tuple(net.params[layer.name][0].shape)
            stated = (p.stride, 1), (p.pad, 0), (p.dilation, 1)
            window = [(given[0] if given else default,) * 2 for given, default in stated]
            yield from (Convolution(FLOAT32, kind, x, w, y, *window) for kind in PASSES)


def main():
    workloads = [
        *(x for x in WORKLOADS.values() if isinstance(x, Workload)),
        Workload(nets.resnet50, (128, 3, 224, 224), trains=True),
    ]
    problems = dict.fromkeys(itertools.chain(*map(convolutions, workloads)))
    cudnn = CudaBackend(0).libraries.cudnn(Settings())

    def first_plan(problem, settings):
        return next(cudnn.routines(problem, settings), None)

    print(f"cuDNN {cudnn.version}: {len(problems)} different passes in {len(workloads)} workloads")
    missing = 0
    for precision, deterministic in itertools.product(PRECISIONS, (False, True)):
        settings = Settings(deterministic=deterministic).for_operator(precision)
        dtype = HALVES.get(precision, FLOAT32)
        layout = wants_channels_last(dtype, settings)
        problems = [replace(x, dtype=dtype, channels_last=layout) for x in problems]
        plans = {problem: first_plan(problem, settings) for problem in problems}
        for problem in (problem for problem, plan in plans.items() if plan is None):
            print(f"  no plan for {problem}")
            missing += 1
        forward = [replace(x, bias_relu=True) for x in problems if x.kind == "forward"]
        fused = sum(first_plan(problem, settings) is not None for problem in forward)
        workspace = max(plan.workspace_bytes for plan in plans.values() if plan)
        print(
            f"{precision}, deterministic={deterministic}: up to {workspace >> 20} MiB of "
            f"workspace; {fused} of {len(forward)} also with bias and ReLU",
            flush=True,
        )
    passes = [x for x in dict.fromkeys(convolutions(workloads[-1])) if x.kind != "filter_grad"]
    hungry = {}
    for last in (True, False):
        plans = {x: first_plan(replace(x, channels_last=last), Settings()) for x in passes}
        hungry[last] = sum(
            plan.workspace_bytes >= 4 * min(x.counts[::2]) for x, plan in plans.items()
        )
    print(
        f"Of ResNet-50's {len(passes)} forward and data-gradient plans in float32, these want as "
        f"much workspace as an image tensor: {hungry[False]}, and {hungry[True]} with channels last"
    )
    if hungry[False] >= hungry[True]:
        sys.exit("row-major tensors no longer suit float32")
    sys.exit(f"{missing} plans are missing" if missing or not problems else None)


if __name__ == "__main__":
    main()
