"""Each layer takes PyTorch's state as it is, and gives its values and gradients."""

import numpy as np
import pytest

import dragonlite as dg
from dragonlite import nn, ops
from tests.support.graphs import assert_close, normal

torch = pytest.importorskip("torch")
T, rnn = torch.nn, torch.nn.utils.rnn
LENGTHS = [5, 2, 4]
FUTURE = torch.ones(5, 5, dtype=torch.bool).triu(1)


def packed(layer, x):
    y, state = layer(rnn.pack_padded_sequence(x, LENGTHS, True, enforce_sorted=False))
    last = state[0] if isinstance(state, tuple) else state
    return rnn.pad_packed_sequence(y, True)[0] + last.sum((0, 2))[:, None, None]


def with_lengths(layer, x):
    y, last = layer(x, lengths=LENGTHS)
    return y + last.sum((0, 2))[:, None, None]


def pair(ours, theirs, shape, our_call=None, their_call=None):
    return ours, theirs, shape, our_call or nn.Model.__call__, their_call or T.Module.__call__


def block(**options):
    return T.TransformerEncoderLayer(8, 2, 32, 0, batch_first=True, **options)


# ruff: noqa: E501
# fmt: off
PAIRS = {
    "Linear": pair(lambda: nn.Linear(8, 3), lambda: T.Linear(8, 3), (3, 5, 8)),
    "Embedding": pair(lambda: nn.Embedding(4, 6, 1), lambda: T.Embedding(4, 6, 1), (3, 5), lambda f, x: f(ops.clip(abs(x) * 2, 0, 3).astype("int64")) * x[..., None], lambda f, x: f((abs(x) * 2).clip(0, 3).long()) * x[..., None]),
    "LayerNorm": pair(lambda: nn.LayerNorm((5, 8)), lambda: T.LayerNorm((5, 8)), (3, 5, 8)),
    "RMSNorm": pair(lambda: nn.RMSNorm(8), lambda: T.RMSNorm(8, 1e-6), (3, 5, 8)),
    "GroupNorm": pair(lambda: nn.GroupNorm(2, 6), lambda: T.GroupNorm(2, 6), (3, 6, 4, 5)),
    "BatchNorm": pair(lambda: nn.BatchNorm(6), lambda: T.BatchNorm2d(6), (3, 6, 4, 5)),
    "Conv1d": pair(lambda: nn.Conv1d(4, 6, 3, 2, 1, group=2), lambda: T.Conv1d(4, 6, 3, 2, 1, groups=2), (3, 4, 9)),
    "Conv2d": pair(lambda: nn.Conv2d(4, 6, 3, pad="same", dilation=2), lambda: T.Conv2d(4, 6, 3, padding="same", dilation=2), (2, 4, 6, 5)),
    "Conv3d": pair(lambda: nn.Conv3d(2, 3, (2, 3, 1)), lambda: T.Conv3d(2, 3, (2, 3, 1)), (2, 2, 4, 5, 3)),
    "ConvTranspose1d": pair(lambda: nn.ConvTranspose1d(4, 6, 3, 2, group=2), lambda: T.ConvTranspose1d(4, 6, 3, 2, groups=2), (3, 4, 9)),
    "ConvTranspose2d": pair(lambda: nn.ConvTranspose2d(4, 2, 3, 2, 1, output_padding=1), lambda: T.ConvTranspose2d(4, 2, 3, 2, 1, 1), (2, 4, 4, 5)),
    "ConvTranspose3d": pair(lambda: nn.ConvTranspose3d(2, 3, 2, 2), lambda: T.ConvTranspose3d(2, 3, 2, 2), (2, 2, 2, 3, 3)),
    "pools": pair(lambda: nn.Sequential(nn.Conv2d(2, 2, 1), nn.MaxPool(3, 2, 1), nn.AvgPool(2)), lambda: T.Sequential(T.Conv2d(2, 2, 1), T.MaxPool2d(3, 2, 1), T.AvgPool2d(2)), (2, 2, 10, 9)),
    "causal attention": pair(lambda: nn.MultiheadAttention(8, 2), lambda: T.MultiheadAttention(8, 2, batch_first=True), (3, 5, 8), lambda f, x: f(x, causal=True), lambda f, x: f(x, x, x, attn_mask=FUTURE)[0]),
    "cross attention": pair(lambda: nn.MultiheadAttention(8, 2), lambda: T.MultiheadAttention(8, 2, batch_first=True), (3, 5, 8), lambda f, x: f(x[:, :2], x * 2, -x), lambda f, x: f(x[:, :2], x * 2, -x)[0]),
    "GPT's block": pair(lambda: nn.TransformerBlock(8, 2), lambda: block(activation="gelu", norm_first=True), (3, 5, 8), lambda f, x: f(x, causal=True), lambda f, x: f(x, FUTURE)),
    "BERT's block": pair(lambda: nn.TransformerBlock(8, 2, activation=ops.relu, norm_first=False), block, (3, 5, 8)),
    "LSTM": pair(lambda: nn.LSTM(8, 4, 2, True, batch_first=True), lambda: T.LSTM(8, 4, 2, bidirectional=True), (3, 5, 8), with_lengths, packed),
    "GRU": pair(lambda: nn.GRU(8, 4, batch_first=True), lambda: T.GRU(8, 4), (3, 5, 8), with_lengths, packed),
    "RNN": pair(lambda: nn.RNN(8, 4, "tanh", bidirectional=True, batch_first=True), lambda: T.RNN(8, 4, bidirectional=True), (3, 5, 8), with_lengths, packed),
    "LSTMCell": pair(lambda: nn.LSTMCell(8, 4), lambda: T.LSTMCell(8, 4), (3, 8), lambda f, x: f(x)[0], lambda f, x: f(x)[0]),
}
# fmt: on


@pytest.mark.parametrize("name", PAIRS)
def test_values_gradients_and_the_state_after_a_step(name, rng, reference):
    make, make_theirs, shape, call, their_call = PAIRS[name]
    torch.manual_seed(0)
    ours, theirs, values = make(), make_theirs(), normal(rng, *shape)
    for weight in theirs.parameters():
        T.init.normal_(weight, 0, 0.5)
    ours.load_state_dict(theirs.state_dict())

    given = torch.tensor(values, requires_grad=True)
    expected = their_call(theirs, given)
    (expected * 0.3).sin().sum().backward()
    torch.optim.SGD(theirs.parameters(), 1).step()

    x = dg.Tensor("x", shape)
    y = call(ours, x)
    cost = ops.sin(y * 0.3).sum()
    step = dg.function(x, [y, dg.grad(cost, x)], updater=dg.updaters.SGD(1).minimize(cost, ours))
    for actual, wanted in zip(step(values), (expected.detach(), given.grad), strict=True):
        assert_close(actual, wanted.numpy(), 2e-5)
    state = ours.state_dict()
    assert state.keys() == theirs.state_dict().keys()
    for key, wanted in theirs.state_dict().items():
        if "num_batches" not in key:
            assert_close(state[key], wanted.numpy(), 2e-5)


@pytest.mark.parametrize(
    ("rule", "settings", "theirs"),
    [
        ("SGD", {"momentum": 0.8}, lambda w: torch.optim.SGD(w, 0.1, 0.8, weight_decay=0.1)),
        ("Nesterov", {}, lambda w: torch.optim.SGD(w, 0.1, 0.9, weight_decay=0.1, nesterov=True)),
        ("Adam", {"eps": 0.1}, lambda w: torch.optim.Adam(w, 0.1, eps=0.1, weight_decay=0.1)),
        ("AdamW", {"eps": 0.1}, lambda w: torch.optim.AdamW(w, 0.1, eps=0.1, weight_decay=0.1)),
    ],
)
def test_pytorchs_arithmetic_under_a_schedule(rule, settings, theirs, reference):
    w, other = dg.shared([1.0, -2.0]), torch.tensor([1.0, -2.0], requires_grad=True)
    ours = getattr(dg.updaters, rule)(
        0.1, weight_decay=0.1, arithmetic="pytorch", schedule=dg.schedules.Cosine(9), **settings
    )
    step, optimizer = dg.function(updater=ours.minimize((w**4).sum() / 9, w)), theirs([other])
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 9)
    for _ in range(8):
        step()
        optimizer.zero_grad()
        ((other**4).sum() / 9).backward()
        optimizer.step()
        schedule.step()
    assert_close(w.get_value(), other.detach().numpy(), 1e-5)


def test_a_plateau_is_pytorchs(rng):
    optimizer = torch.optim.SGD([torch.zeros(1)], 1)
    theirs = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=2)
    ours = dg.schedules.Plateau(0.5, 2)
    for value in rng.uniform(1, 2, 40) - np.arange(40) / 90:
        ours.observe(value)
        theirs.step(value)
        assert ours(0) == optimizer.param_groups[0]["lr"]
    assert ours(0) < 0.1


def test_run_data_takes_a_data_loader(rng, reference):
    x, y = normal(rng, 10, 4), rng.integers(0, 3, 10)
    data = torch.utils.data.TensorDataset(torch.tensor(x), torch.tensor(y))
    model = nn.Linear(4, 3)
    expected = dg.train.run_data(model, None, dg.train.Batcher(x, y, 4))
    assert dg.train.run_data(model, None, torch.utils.data.DataLoader(data, 4)) == expected


def test_files_go_both_ways_and_may_be_bfloat16(tmp_path):
    from safetensors.torch import load_file, save_file

    ours, theirs, path = nn.LSTM(3, 4), T.LSTM(3, 4), tmp_path / "m.safetensors"
    ours.save_weights(path)
    theirs.load_state_dict(load_file(path))
    save_file({key: x.bfloat16() * 2 for key, x in theirs.state_dict().items()}, path)
    before = ours.state_dict()
    ours.load_weights(path)
    for key, value in ours.state_dict().items():
        assert_close(value, before[key] * 2, 1e-2)
