"""Prototxts with spare, repeated or provisional parts, which Caffe or its forks accept."""

import numpy as np
import pytest

import dragonlite.caffe as caffe
from dragonlite.errors import FormatError, NetError, ShapeError
from tests.support.nets import LENET, SGD, inputs, layer, make_net, make_solver

pytestmark = pytest.mark.usefixtures("reference")

X, RELU = inputs(x=(1, 2, 3, 4)), layer("ReLU", "x", "y")


@pytest.mark.parametrize(
    "declared",
    [
        f'input: "x" {X}',
        f'input: "x" input: "unused" {X}',
        f'input: "x" input_dim: [1, 2, 3, 4] {X}',
        'input: ["x", "x"] input_dim: [1, 2, 3, 4, 1, 2, 3, 4]',
        X + X,
    ],
)
def test_an_input_declared_twice(declared, tmp_path):
    net = make_net(tmp_path, declared + RELU)
    assert (net.inputs, net.outputs, net.blobs["y"].shape) == (["x"], ["y"], (1, 2, 3, 4))


def test_two_shapes_for_one_input(tmp_path):
    with pytest.raises(NetError, match="produced by layer 'input' too"):
        make_net(tmp_path, X + inputs(x=(5,)))
    with pytest.warns(UserWarning, match=r"the shapes are \[5\]"):
        net = make_net(tmp_path, 'input: "x" input_dim: [1, 1, 1, 1] input_shape { dim: 5 }')
    assert net.blobs["x"].shape == (5,)


def test_an_input_with_no_shape_stays_where_the_phase_needs_it(tmp_path):
    made = layer(
        "DummyData", "", "x", "dummy_data_param { shape { dim: 2 } } include { phase: TRAIN }"
    )
    nets = [make_net(tmp_path, f'input: "x" {made}{RELU}', phase) for phase in (0, 1)]
    assert [net.inputs for net in nets] == [[], ["x"]]


@pytest.mark.parametrize("placeholder", [(1, 4), (1,), (1, 1, 1, 1), ()])
@pytest.mark.parametrize("kind", ["ROIPooling", "ROIAlign", "PSROIPooling"])
def test_regions_may_get_their_shape_later(kind, placeholder, tmp_path):
    settings = "roi_pooling_param { pooled_h: 1 pooled_w: 1 }"
    settings += " psroi_pooling_param { spatial_scale: 1 output_dim: 1 group_size: 1 }"
    text = inputs(x=(1, 1, 3, 3), rois=placeholder) + layer(kind, "x rois", "y", settings)
    net = make_net(tmp_path, text)
    assert net.blobs["y"].shape == (1, 1, 1, 1)
    with pytest.raises(ShapeError, match="layer 'y'"):
        net.forward()
    net.blobs["rois"].reshape(2, 5)
    result = net.forward(x=np.full((1, 1, 3, 3), 7), rois=np.array([[0, 0, 0, 1, 1]] * 2))
    np.testing.assert_allclose(result["y"].ravel(), [7, 7], rtol=1e-6)


def test_the_images_size_may_get_its_shape_later(tmp_path):
    text = inputs(scores=(1, 18, 2, 2), moves=(1, 36, 2, 2), info=(1,))
    net = make_net(tmp_path, text + layer("Proposal", "scores moves info", "y"))
    with pytest.raises(ShapeError, match="image information"):
        net.forward()
    net.blobs["info"].reshape(1, 3)
    net.blobs["info"].data[...] = 40, 40, 1
    assert net.forward()["y"].max() == 39


def test_settings_that_change_no_result(tmp_path):
    more = "solver_data_type: FLOAT16 richness: 200 larc: false eval_type: 'classification'"
    text = "mem_param { optimize_train: true x { } } engine: 'MKLDNN' " + LENET.replace(
        "kernel_size: 3", "kernel_size: 3 engine: MKL2017 cudnn_math_override: -1"
    )
    solvers = make_solver(tmp_path), make_solver(tmp_path, text, f"{SGD} {more}")
    for solver in solvers:
        solver.step(1)
    np.testing.assert_array_equal(*(x.net.params["conv1"][0].data for x in solvers))


@pytest.mark.parametrize("setting", ["larc_turbo: true", "stage_lr: 0.1", "richness:", "engine {"])
def test_settings_that_would_matter_are_refused(setting, tmp_path):
    with pytest.raises(FormatError, match=setting.split()[0].strip(":")):
        make_solver(tmp_path, settings=f"{SGD} {setting}")


def test_solver_fields_that_nothing_reads(tmp_path):
    make_solver(tmp_path, settings='lr_policy: "fixed" regularization_type: "none"').step(1)
    path = tmp_path / "solver.prototxt"
    path.write_text(f"train_{path.read_text()} test_iter: 5 test_interval: 1")
    with pytest.warns(UserWarning, match="test_iter is ignored"):
        solver = caffe.get_solver(path)
    solver.step(2)
    assert (solver.iter, list(solver.test_nets)) == (2, [])
