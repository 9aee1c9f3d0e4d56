"""V0 and V1 nets and weights, and old solvers, against the same written in today's syntax."""

import numpy as np
import pytest
from google.protobuf import text_format

import dragonlite.caffe as caffe
from dragonlite.caffe.engine.net import engine_of
from dragonlite.caffe.formats.prototxt import parse_prototxt
from dragonlite.caffe.formats.upgrade import upgrade_net, upgrade_solver
from dragonlite.errors import Error, NetError
from dragonlite.proto import caffe_pb2
from tests.support.nets import dense, inputs, make_net

V0 = """
layers { top: "x" layer { name: "d" type: "data" source: "db" batchsize: 2 cropsize: 9 } }
layers { bottom: "x" top: "wide" layer { name: "pad" type: "padding" pad: 2 } }
layers { bottom: "wide" top: "c"
         layer { name: "c" type: "conv" num_output: 4 kernelsize: 3 biasterm: false
                 blobs_lr: 1 blobs_lr: 2 weight_decay: 0 } }
layers { bottom: "c" top: "p" layer { name: "p" type: "pool" pool: AVE kernelsize: 2 } }
"""
V1 = """
layers { name: "d" type: DATA top: "x" data_param { source: "db" batch_size: 2 crop_size: 9 } }
layers { name: "c" type: CONVOLUTION bottom: "x" top: "c" blobs_lr: [1, 2] weight_decay: 0
         convolution_param { num_output: 4 kernel_size: 3 pad: 2 bias_term: false } }
layers { name: "p" type: POOLING bottom: "c" top: "p" pooling_param { pool: AVE kernel_size: 2 } }
"""
CURRENT = """
layer { name: "d" type: "Data" top: "x"
        data_param { source: "db" batch_size: 2 } transform_param { crop_size: 9 } }
layer { name: "c" type: "Convolution" bottom: "x" top: "c"
        param { lr_mult: 1 decay_mult: 0 } param { lr_mult: 2 }
        convolution_param { num_output: 4 kernel_size: 3 pad: 2 bias_term: false } }
layer { name: "p" type: "Pooling" bottom: "c" top: "p" pooling_param { pool: AVE kernel_size: 2 } }
"""


def upgraded(text):
    return upgrade_net(*parse_prototxt(text, caffe_pb2.NetParameter))[0]


@pytest.mark.parametrize("text", [V0, V1, CURRENT], ids=["V0", "V1", "current"])
def test_every_syntax_gives_the_same_net(text):
    assert upgraded(text) == text_format.Parse(CURRENT, caffe_pb2.NetParameter())


def test_every_v1_type_becomes_a_known_one():
    names = set(caffe_pb2.V1LayerParameter.LayerType.keys()) - {"NONE"}
    net = upgraded(" ".join(f"layers {{ type: {name} }}" for name in names))
    assert len({layer.type for layer in net.layer} & set(caffe.layer_type_list())) == len(names)


def test_input_fields_become_a_layer():
    (layer,) = upgraded('input: ["a", "b"] input_dim: [1, 2, 3, 4, 5, 6, 7, 8]').layer
    shapes = [list(shape.dim) for shape in layer.input_param.shape]
    assert (layer.type, layer.top, shapes) == ("Input", ["a", "b"], [[1, 2, 3, 4], [5, 6, 7, 8]])


@pytest.mark.parametrize(
    ("text", "fact"),
    [
        ('layers { name: "a" type: RELU\nbottom: "z" top: "y" }', ":3: layer 'a'.*'z'"),
        ('layers { layer { name: "a"\ntype: "convv" } }', "(?s):3: layer 'a'.*mean 'conv'"),
        ("layers {} layers {}\nlayer {}", ":3: the net mixes"),
        ('input: "b" input_dim: 1', ":1: 2 inputs have 0 input_shape and 5 input_dim"),
        (V0.replace('"conv"', '"relu"'), ":4: layer 'pad'.*cannot be merged"),
    ],
)
def test_errors_point_into_the_old_text(tmp_path, text, fact):
    with pytest.raises(Error, match=fact):
        make_net(tmp_path, f'input: "x" input_dim: [1, 1, 1, 1]\n{text}')


@pytest.mark.parametrize(
    ("text", "spelling"),
    [
        ('layers { name: "a" type: RELU bottom: "z" top: "y" }', "RELU"),
        ('layers { name: "a" type: INNER_PRODUCT bottom: "x" top: "y" }', "INNER_PRODUCT"),
        ('layers { name: "a" type: DATA top: "y" }', "DATA"),
        ('layers { name: "a" type: VIDEO_DATA top: "y" image_data_param {} }', "VIDEO_DATA"),
        ('layers { bottom: "x" top: "y" layer { name: "a" type: "conv" } }', "conv"),
        ('layer { name: "a" type: "InnerProduct" bottom: "x" top: "y" }', "InnerProduct"),
    ],
)
def test_errors_spell_the_type_as_the_file_does(tmp_path, text, spelling):
    for _ in range(2):  # the second definition comes from the cache
        with pytest.raises(Error, match=rf"layer 'a' \({spelling}\)"):
            make_net(tmp_path, f'input: "x" input_dim: [1, 1, 1, 1]\n{text}')


def test_only_a_layers_own_origin_has_the_old_spelling(tmp_path):
    text = """input: "x" input_dim: [1, 1, 1, 1]
    layers { name: "a" type: RELU bottom: "x" top: "y" }
    layers { name: "b" type: ELTWISE bottom: "y" bottom: "y" top: "z" }"""
    layers = engine_of(make_net(tmp_path, text)).layers
    assert [x.type for x in layers] == ["Input", "ReLU", "Split", "Eltwise"]
    assert [x.spec.origin.layer_type for x in layers] == ["Input", "RELU", "Split", "ELTWISE"]


@pytest.mark.parametrize("version", [0, 1])
def test_old_weights_load(tmp_path, version):
    sizes = {"num": 1, "channels": 1}
    blobs = [
        {**sizes, "height": 2, "width": 3, "data": range(6)},
        {**sizes, "height": 1, "width": 2, "data": [7, 8]},
    ]
    layer = {"name": "ip", "blobs": blobs}
    old = caffe_pb2.NetParameter(layers=[layer if version else {"layer": layer}])
    (tmp_path / "w").write_bytes(old.SerializeToString())
    net = make_net(tmp_path, inputs(x=(1, 3)) + dense("x", "ip", 2))
    net.copy_from(tmp_path / "w")
    np.testing.assert_array_equal(net.params["ip"][0].data, [[0, 1, 2], [3, 4, 5]])
    np.testing.assert_array_equal(net.params["ip"][1].data, [7, 8])


@pytest.mark.parametrize("kind", ["SGD", "Nesterov", "AdaGrad", "RMSProp", "AdaDelta", "Adam"])
def test_solver_type(kind):
    solver, source = parse_prototxt(f"solver_type: {kind.upper()}", caffe_pb2.SolverParameter)
    upgrade_solver(solver, source)
    assert solver == caffe_pb2.SolverParameter(type=kind)


def test_a_solver_with_both_spellings():
    with pytest.raises(NetError, match=":2: the solver has both"):
        upgrade_solver(*parse_prototxt('type: "SGD"\nsolver_type: SGD', caffe_pb2.SolverParameter))
