"""Models, layers, recurrent nets, and the updaters that train them."""

from typing import TYPE_CHECKING

from dragonlite.base.lazy import import_on_use

if TYPE_CHECKING:
    from dragonlite.nn.containers import ModelDict, ModelList, Sequential
    from dragonlite.nn.convolutions import (
        Conv1d,
        Conv2d,
        Conv3d,
        ConvTranspose1d,
        ConvTranspose2d,
        ConvTranspose3d,
    )
    from dragonlite.nn.graph_model import Graph
    from dragonlite.nn.layers import AvgPool, Dense, Dropout, Embedding, Linear, MaxPool
    from dragonlite.nn.model import Model
    from dragonlite.nn.norms import BatchNorm, GroupNorm, LayerNorm, RMSNorm
    from dragonlite.nn.recurrent import GRU, LSTM, RNN, GRUCell, LSTMCell, RNNCell
    from dragonlite.nn.transformer import KeyValueCache, MultiheadAttention, TransformerBlock

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "AvgPool",
    "BatchNorm",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "Dense",
    "Dropout",
    "Embedding",
    "GRUCell",
    "Graph",
    "GroupNorm",
    "KeyValueCache",
    "LSTMCell",
    "LayerNorm",
    "Linear",
    "MaxPool",
    "Model",
    "ModelDict",
    "ModelList",
    "MultiheadAttention",
    "RMSNorm",
    "RNNCell",
    "Sequential",
    "TransformerBlock",
]

_MEMBERS = {
    "containers": "ModelDict ModelList Sequential",
    "convolutions": "Conv1d Conv2d Conv3d ConvTranspose1d ConvTranspose2d ConvTranspose3d",
    "graph_model": "Graph",
    "layers": "AvgPool Dense Dropout Embedding Linear MaxPool",
    "model": "Model",
    "norms": "BatchNorm GroupNorm LayerNorm RMSNorm",
    "recurrent": "GRU LSTM RNN GRUCell LSTMCell RNNCell",
    "transformer": "KeyValueCache MultiheadAttention TransformerBlock",
}
import_on_use(__name__, (*_MEMBERS, "schedules", "updaters"), _MEMBERS)
