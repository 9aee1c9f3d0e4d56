"""Models, layers, recurrent nets, and the updaters that train them."""

from typing import TYPE_CHECKING

from dragonlite.base.lazy import import_on_use

if TYPE_CHECKING:
    from dragonlite.nn.graph_model import Graph
    from dragonlite.nn.layers import BatchNorm, Conv2d, Dense, Sequential
    from dragonlite.nn.model import Model
    from dragonlite.nn.recurrent import GRU, LSTM, RNN, GRUCell, LSTMCell, RNNCell

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "BatchNorm",
    "Conv2d",
    "Dense",
    "GRUCell",
    "Graph",
    "LSTMCell",
    "Model",
    "RNNCell",
    "Sequential",
]

_MEMBERS = {
    "graph_model": "Graph",
    "layers": "BatchNorm Conv2d Dense Sequential",
    "model": "Model",
    "recurrent": "GRU LSTM RNN GRUCell LSTMCell RNNCell",
}

import_on_use(__name__, (*_MEMBERS, "updaters"), _MEMBERS)
