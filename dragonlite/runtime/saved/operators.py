"""The operators that a file may name.

Names and fields are promises: stored graphs must open in every later release. To change one, raise
`archive.FUNCTION.version`, and add to `MIGRATIONS` what rewrites a node of the old version.
"""

from __future__ import annotations

from collections.abc import Callable

from dragonlite.graph import checks, multiple
from dragonlite.graph.op import Op
from dragonlite.graph.primitives import (
    activation,
    arithmetic,
    concat,
    convolution,
    elementwise,
    gather,
    matmul,
    nonzero,
    random,
    ranking,
    reduce,
    scan,
    views,
)
from dragonlite.graph.primitives import bins as roi
from dragonlite.graph.primitives import pooling as pool
from dragonlite.graph.specialization import StandIn
from dragonlite.ops import activation as softmax
from dragonlite.ops import ctc, loss, norm, proposals
from dragonlite.proto import Message

OPERATORS: dict[str, type[Op]] = {
    # Element by element
    "abs": arithmetic.Abs,
    "add": elementwise.Add,
    "bitwise": elementwise.Bitwise,
    "cast": elementwise.Cast,
    "checked_indices": checks.CheckedIndices,
    "checked_labels": ctc.CheckedLabels,
    "compare": elementwise.Compare,
    "cos": arithmetic.Cos,
    "divide": elementwise.Divide,
    "elu": activation.Elu,
    "exp": arithmetic.Exp,
    "fixed_power": arithmetic.FixedPower,
    "floor": arithmetic.Floor,
    "floor_divide": arithmetic.FloorDivide,
    "identity": elementwise.Identity,
    "log": arithmetic.Log,
    "maximum": arithmetic.Maximum,
    "minimum": arithmetic.Minimum,
    "multiply": elementwise.Multiply,
    "negate": elementwise.Negate,
    "power": arithmetic.Power,
    "random_uniform": random.RandomUniform,
    "relu": activation.Relu,
    "remainder": arithmetic.Remainder,
    "sigmoid": activation.Sigmoid,
    "sin": arithmetic.Sin,
    "softplus": activation.Softplus,
    "sqrt": arithmetic.Sqrt,
    "stop_gradient": elementwise.StopGradient,
    "straight_through": elementwise.StraightThrough,
    "subtract": elementwise.Subtract,
    "tanh": activation.Tanh,
    "where": elementwise.Where,
    # Making and moving elements
    "arange": views.Arange,
    "broadcast": views.Broadcast,
    "concat": concat.Concat,
    "full": views.Full,
    "gather": gather.Gather,
    "one_per_prediction": loss._OnePerPrediction,
    "pad": views.Pad,
    "reshape": views.Reshape,
    "scatter_add": gather.ScatterAdd,
    "slice": views.Slice,
    "stand_in": StandIn,
    "transpose": views.Transpose,
    # Along axes
    "batch_matmul": matmul.BatchMatMul,
    "channel_energy": norm.ChannelEnergy,
    "log_softmax": softmax.LogSoftmax,
    "matmul": matmul.MatMul,
    "max": reduce.Max,
    "softmax": softmax.Softmax,
    "standardize": norm.Standardize,
    "sum": reduce.Sum,
    "top_indices": ranking.TopIndices,
    # Windows and regions
    "avg_pool": pool.AvgPool,
    "avg_pool_grad": pool.AvgPoolGrad,
    "bin_max_index": roi.BinMaxIndex,
    "bin_sum": roi.BinSum,
    "bin_sum_grad": roi.BinSumGrad,
    "conv": convolution.Conv,
    "conv_data_grad": convolution.ConvDataGrad,
    "conv_filter_grad": convolution.ConvFilterGrad,
    "indexed_max_pool": pool.IndexedMaxPool,
    "max_pool": pool.MaxPool,
    "max_pool_grad": pool.MaxPoolGrad,
    "max_pool_index": pool.MaxPoolIndex,
    "pool_pick": pool.PoolPick,
    "sampled_pool_index": pool.SampledPoolIndex,
    # Loops, and our own host operators
    "item": multiple.Item,
    "scan": scan.Scan,
    "propose": proposals.Propose,
    "true_places": nonzero.TruePlaces,
}

NAMES = {kind: name for name, kind in OPERATORS.items()}

#: For a version, what changes one of its NodeDefs, in place, into one of the next version.
MIGRATIONS: dict[int, Callable[[Message], None]] = {}
