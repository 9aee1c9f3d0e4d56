"""Small prototxts, and the nets and solvers made from them."""

import numpy as np

import dragonlite.caffe as caffe

FILLERS = 'weight_filler { type: "xavier" } bias_filler { type: "gaussian" std: 0.1 }'


def layer(kind, bottoms, tops, settings="", name=None):
    """One line of a prototxt. `bottoms` and `tops` are names with spaces between."""
    wires = [f'bottom: "{x}"' for x in bottoms.split()] + [f'top: "{x}"' for x in tops.split()]
    name = name or (f"{kind}_{tops}".lower() if tops in bottoms.split() else tops.split()[0])
    return f'layer {{ name: "{name}" type: "{kind}" {" ".join(wires)} {settings} }}\n'


def inputs(**shapes):
    dims = " ".join(f"shape {{ dim: {list(shape)} }}" for shape in shapes.values())
    return layer("Input", "", " ".join(shapes), f"input_param {{ {dims} }}", "input")


def conv(bottom, top, outputs, kernel, more="", name=None):
    settings = f"num_output: {outputs} kernel_size: {kernel} {more} {FILLERS}"
    return layer("Convolution", bottom, top, f"convolution_param {{ {settings} }}", name)


def dense(bottom, top, outputs, more="", outside=""):
    settings = f"inner_product_param {{ num_output: {outputs} {more} {FILLERS} }} {outside}"
    return layer("InnerProduct", bottom, top, settings)


def pool(bottom, top, settings="kernel_size: 2 stride: 2"):
    return layer("Pooling", bottom, top, f"pooling_param {{ {settings} }}")


LENET = (
    inputs(data=(4, 1, 12, 12), label=(4,))
    + conv("data", "conv1", 4, 3)
    + pool("conv1", "pool1")
    + conv("pool1", "conv2", 6, 2)
    + pool("conv2", "pool2")
    + dense("pool2", "ip1", 10)
    + layer("ReLU", "ip1", "ip1")
    + dense("ip1", "ip2", 3)
    + layer("SoftmaxWithLoss", "ip2 label", "loss")
)

SGD = 'base_lr: 0.05 momentum: 0.9 weight_decay: 0.01 lr_policy: "fixed"'


def make_net(folder, text, phase=caffe.TRAIN):
    (folder / "net.prototxt").write_text(text)
    return caffe.Net(folder / "net.prototxt", phase)


def make_solver(folder, text=LENET, settings=SGD):
    """`settings` begin on line 3. The inputs are filled."""
    (folder / "net.prototxt").write_text(text)
    path = folder / "solver.prototxt"
    path.write_text(f'net: "{(folder / "net.prototxt").as_posix()}"\nrandom_seed: 1\n{settings}')
    solver = caffe.get_solver(path)
    for net in (solver.net, *solver.test_nets):
        feed(net)
    return solver


def feed(net, seed=0):
    """Fill the inputs: `label` with classes from 0 to 2, the others with noise."""
    rng = np.random.default_rng(seed)
    for name in net.inputs:
        blob = net.blobs[name]
        blob.data[...] = (
            rng.integers(3, size=blob.shape) if name == "label" else rng.normal(size=blob.shape)
        )


def weights(net):
    """All of a net's parameters, as one vector."""
    return np.concatenate([blob.data.ravel() for blobs in net.params.values() for blob in blobs])


def in_layer_mode(net):
    net.before_forward(lambda index: None)
    return net


def programs_in_a_step(backend):
    """The gradients and the update; between them, a GPU that runs ahead has its check."""
    return 3 if backend.name == "cuda" else 2
