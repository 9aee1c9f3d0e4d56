"""Models, layers, recurrent nets, and the updaters that train them."""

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
