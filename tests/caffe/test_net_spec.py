"""`NetSpec`, against protobuf's parser, and `coord_map`, against a running net."""

from pathlib import Path

import numpy as np
import pytest
from google.protobuf import text_format

import dragonlite.caffe as caffe
from dragonlite.caffe import coord_map
from dragonlite.caffe import layers as L
from dragonlite.caffe import params as P
from dragonlite.errors import Error, NetError
from dragonlite.proto import caffe_pb2
from tests.support.nets import make_net


def test_names_fields_and_order():
    n = caffe.NetSpec()
    n.data, n["a/label"] = L.Data(source=Path("db"), backend=P.Data.LMDB, ntop=2)
    conv = L.Convolution(
        n.data, kernel_size=np.int64(3), stride=[1, 2], param=[{"lr_mult": 1}, {"lr_mult": 2}]
    )
    n.relu = L.ReLU(conv, in_place=True, include={"phase": caffe.TEST})
    n.pool = L.Pooling(n.relu, pool="AVE", name="other", pooling_param={"global_pooling": 1})
    n.quiet = L.Silence(n.pool, n["a/label"], ntop=0)
    expected = """
    layer { name: "data" type: "Data" top: ["data", "a/label"]
            data_param { source: "db" backend: LMDB } }
    layer { name: "Convolution1" type: "Convolution" bottom: "data" top: "Convolution1"
            param { lr_mult: 1 } param { lr_mult: 2 }
            convolution_param { kernel_size: 3 stride: [1, 2] } }
    layer { name: "relu" type: "ReLU" bottom: "Convolution1" top: "Convolution1"
            include { phase: TEST } }
    layer { name: "other" type: "Pooling" bottom: "Convolution1" top: "pool"
            pooling_param { pool: AVE global_pooling: true } }
    layer { name: "quiet" type: "Silence" bottom: ["pool", "a/label"] }
    """
    assert n.to_proto() == text_format.Parse(expected, caffe_pb2.NetParameter())


def test_a_net_deeper_than_pythons_stack():
    top = L.Input()
    for _ in range(1500):
        top = L.ReLU(top)
    last = caffe.to_proto(top).layer[-1]
    assert (last.name, last.bottom) == ("ReLU1500", ["ReLU1499"])


@pytest.mark.parametrize(
    ("build", "built_in", "fact"),
    [
        (lambda: L.Pooling(kernel_sise=2), AttributeError, "(?s)'Pooling1'.*mean 'kernel_size'"),
        (lambda: L.Pooling(pad=3 / 2), TypeError, "divide with //"),
        (lambda: L.Pooling(pool="MEAN"), ValueError, "one of MAX, AVE"),
        (lambda: L.ReLU("data"), TypeError, "input 0 is not a Top"),
        (lambda: L.Data(ntop=2), AttributeError, "its own name"),
        (lambda: caffe.NetSpec().conv, KeyError, "no top named 'conv'"),
        (lambda: P.Poolin.MAX, AttributeError, "did you mean 'Pooling'"),
    ],
)
def test_mistakes(build, built_in, fact):
    with pytest.raises(built_in, match=fact) as caught:
        caffe.to_proto(build())
    assert isinstance(caught.value, Error)


def down_and_up(data, pad, up_kernel=4, up_stride=2):
    ones = {"num_output": 1, "weight_filler": {"value": 1}}
    conv = L.Convolution(data, kernel_size=3, dilation=2, pad=pad, **ones)
    pool = L.Pooling(L.ReLU(conv), pool=P.Pooling.AVE, kernel_size=2, stride=2)
    return L.Deconvolution(pool, kernel_size=up_kernel, stride=up_stride, **ones)


@pytest.mark.parametrize("pad", [2, 5])
def test_a_crop_lines_up_with_the_input(tmp_path, reference, pad):
    n = caffe.NetSpec()
    n.data = L.Input(shape={"dim": [1, 1, 24, 24]})
    n.aligned = coord_map.crop(down_and_up(n.data, pad), n.data)
    net = make_net(tmp_path, str(n.to_proto()))
    net.blobs["data"].data[0, 0, 10:12, 12:14] = 1
    blot = net.forward()["aligned"][0, 0]
    centre = [np.average(np.arange(24), weights=blot.sum(axis)) for axis in (1, 0)]
    assert centre == pytest.approx([10.5, 12.5])


def test_maps_go_both_ways():
    data = L.Input()
    pool = L.Pooling(data, kernel_h=3, kernel_w=5, stride=2)
    axis, scale, shift = coord_map.coord_map_from_to(pool, data)
    assert (axis, list(scale), list(shift)) == (1, [2], [1, 2])
    _, scale, shift = coord_map.coord_map_from_to(data, pool)
    assert (list(scale), list(shift)) == ([0.5], [-0.5, -1])


@pytest.mark.parametrize(
    ("build", "fact"),
    [
        (lambda x: down_and_up(x, 2, up_stride=4), "differ in scale"),
        (lambda x: down_and_up(x, 2, up_kernel=3), "between pixels"),
        (lambda x: down_and_up(x, 0), "outside the blob"),
        (lambda x: L.InnerProduct(x), "layers that keep positions"),
    ],
)
def test_crops_that_cannot_line_up(build, fact):
    data = L.Input()
    with pytest.raises(NetError, match=fact):
        coord_map.crop(build(data), data)
