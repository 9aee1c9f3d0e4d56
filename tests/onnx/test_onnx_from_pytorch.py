"""Models that PyTorch has exported give its values and gradients, at other sizes too."""

import importlib
from pathlib import Path

import pytest

import dragonlite as dg
from tests.support.graphs import assert_close

NAMES = ["resnet18", "mobilenet-v3", "efficientnet-b0", "convnext-tiny", "vit-tiny"]
NAMES += ["bert", "gpt", "unet", "yolo", "lstm"]
# The older exporter lacks an operator that this GPT uses.
EXPORTS = [(name, dynamo) for name in NAMES for dynamo in (True, False) if dynamo or name != "gpt"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("name", "dynamo"), EXPORTS)
def test_values_and_gradients(name, dynamo, tmp_path, monkeypatch):
    torch, *_ = map(pytest.importorskip, ("torch", "transformers", "onnxscript"))
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    models, path = importlib.import_module("torch_models"), tmp_path / "model.onnx"
    theirs = models.exported(name, str(path), dynamo, 18 if dynamo else 14)
    model, given = dg.onnx.load(path), models.example_for(name, 3)
    given = given[:, :50] if isinstance(model.inputs[0].shape[1], str) else given
    inputs, sources = model.declared_inputs(), {}
    if given.is_floating_point():
        sources[inputs["x"]] = given.requires_grad_()
    # Exporters fold, merge and transpose some weights. The others keep their names and values.
    for key, weight in theirs.named_parameters():
        own = model.parameters().get(key)
        if (
            own is not None
            and weight.max() > weight.min()
            and torch.equal(torch.tensor(own.get_value()), weight)
        ):
            sources[own] = weight
    assert len(sources) > (name != "lstm")

    expected = theirs(given)
    weights = torch.randn_like(expected)
    gradients = torch.autograd.grad((expected * weights).sum(), list(sources.values()))
    y = model(**inputs)
    with dg.device_scope("cpu"):
        call = dg.function(inputs, [y, *dg.grad(y * weights.numpy(), list(sources))])
    found, *slopes = call(given.detach())
    assert_close(found, expected.detach().numpy(), 2e-4)
    for slope, wanted in zip(slopes, gradients, strict=True):
        # In the norm, since a rounding may tip a ReLU or a maximum.
        assert (torch.tensor(slope) - wanted).norm() <= 2e-2 * wanted.norm() + 1e-4
