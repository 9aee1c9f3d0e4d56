"""Each filler's distribution, as a layer's weights show it."""

from statistics import NormalDist

import numpy as np
import pytest

import dragonlite as dg
from tests.support.graphs import assert_close
from tests.support.nets import inputs, layer, make_net

OUTPUTS, CHANNELS, KERNEL = 80, 20, 5
FANS = {"FAN_IN": 500, "FAN_OUT": 2000, "AVERAGE": 1250}


def filled(folder, filler, kernel=f"kernel_size: {KERNEL}"):
    settings = (
        f"convolution_param {{ num_output: {OUTPUTS} {kernel} weight_filler {{ {filler} }} }}"
    )
    text = inputs(x=(1, CHANNELS, 5, 5)) + layer("Convolution", "x", "y", settings)
    return make_net(folder, text).params["y"][0].data


def assert_drawn_from(values, quantile):
    """Compares the deciles. With 40,000 values they are good to about 1% of their range."""
    levels = np.arange(1, 10) / 10
    expected = np.array([quantile(level) for level in levels])
    np.testing.assert_allclose(np.quantile(values, levels), expected, 0, 0.02 * np.ptp(expected))


def test_constant(tmp_path):
    assert not filled(tmp_path, "").any()
    assert (filled(tmp_path, 'type: "constant" value: -2.5') == -2.5).all()


def test_uniform(tmp_path):
    values = filled(tmp_path, 'type: "uniform" min: -1 max: 3')
    assert -1 <= values.min() < values.max() <= 3
    assert_drawn_from(values, lambda level: 4 * level - 1)


def test_gaussian(tmp_path):
    values = filled(tmp_path, 'type: "gaussian" mean: 1 std: 3')
    assert_drawn_from(values, NormalDist(1, 3).inv_cdf)


def test_sparse_gaussian(tmp_path):
    values = filled(tmp_path, 'type: "gaussian" sparse: 60')
    assert np.count_nonzero(values, axis=0).mean() == pytest.approx(60, abs=1)
    assert_drawn_from(values[values != 0], NormalDist().inv_cdf)


@pytest.mark.parametrize("norm", FANS)
def test_xavier_and_msra(norm, tmp_path):
    limit = (3 / FANS[norm]) ** 0.5
    values = filled(tmp_path, f'type: "xavier" variance_norm: {norm}')
    assert_drawn_from(values, lambda level: (2 * level - 1) * limit)
    values = filled(tmp_path, f'type: "msra" variance_norm: {norm}')
    assert_drawn_from(values, NormalDist(0, (2 / FANS[norm]) ** 0.5).inv_cdf)


def test_positive_unitball(tmp_path):
    values = filled(tmp_path, 'type: "positive_unitball"')
    assert_close(values.sum((1, 2, 3)), np.ones(OUTPUTS))
    assert_drawn_from(values, lambda level: 2 * level / FANS["FAN_IN"])


@pytest.mark.parametrize("factor", [2, 3])
def test_bilinear_makes_deconvolution_interpolate(factor, tmp_path, reference):
    kernel = 2 * factor - factor % 2
    settings = f"""num_output: 1 kernel_size: {kernel} stride: {factor} bias_term: false
        weight_filler {{ type: "bilinear" }}"""
    text = inputs(x=(1, 1, 4, 4))
    net = make_net(
        tmp_path, text + layer("Deconvolution", "x", "y", f"convolution_param {{ {settings} }}")
    )
    y = net.forward(x=[[np.add.outer(10 * np.arange(4), np.arange(4))]])["y"][0, 0]
    positions = (np.arange(len(y)) - (kernel - 1) / 2) / factor
    inside = (positions >= 0) & (positions <= 3)
    assert_close(y[inside][:, inside], np.add.outer(10 * positions[inside], positions[inside]))


def test_a_seed_repeats_the_draw(tmp_path):
    def draw(seed):
        dg.set_random_seed(seed)
        return filled(tmp_path, 'type: "msra"')

    assert (draw(1) == draw(1)).all()
    assert (draw(1) != draw(2)).any()


@pytest.mark.parametrize(
    ("filler", "cause"),
    [
        ('type: "uniform" min: 2', "range is empty"),
        ('type: "gaussian" std: -1', "std is -1"),
        ('type: "xavier" sparse: 2', "cannot have sparse"),
        ('type: "bilinear"', "square"),
    ],
)
def test_a_bad_filler_gives_line_layer_and_remedy(filler, cause, tmp_path):
    with pytest.raises(dg.Error, match=rf"net\.prototxt:2: layer 'y'.*{cause}") as caught:
        filled(tmp_path, filler, "kernel_h: 2 kernel_w: 3")
    assert caught.value.fix
