"""What a layer's function is given: its settings, and the means to declare weights and state."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from dragonlite.caffe.engine.declarations import Declarations
from dragonlite.caffe.engine.fillers import Start
from dragonlite.caffe.formats.layer_spec import LayerSpec
from dragonlite.core.arrays import as_array
from dragonlite.core.dtypes import FLOAT32
from dragonlite.core.memory import Array
from dragonlite.core.sizes import Dim, Shape, constant_shape
from dragonlite.core.storage import Storage
from dragonlite.errors import NetError, Origin
from dragonlite.graph.requirements import require_same_shape
from dragonlite.graph.seeds import new_stream
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.random import advanced
from dragonlite.proto import Message, caffe_pb2


class LayerContext:
    """What one build of a layer is given: its settings, and the means to declare state.

    A layer is built more than once, mostly with symbols for its batch and image sizes.
    """

    def __init__(
        self,
        spec: LayerSpec,
        phase: int,
        owned: Declarations,
        state: Mapping[Tensor, Tensor],
        frozen_statistics: bool | None = None,
        fills: bool = True,
    ):
        """With `fills`, a new parameter gets its values at once, not after the net is built.

        `state` has the values that earlier layers of the same pass gave to shared state.
        """
        self.proto = spec.proto
        #: The layer's own block, if its type was registered with a schema.
        self.params: Message = None
        self.phase = phase
        self.training: bool = phase == caffe_pb2.TRAIN
        self.top_count = max(len(spec.proto.top), 1)
        #: The next value of each leaf that this layer changes.
        self.updates: dict[Tensor, Tensor] = {}
        #: The leaves from `carried`. Whoever runs the graph sizes their storages first.
        self.carried_leaves: list[Tensor] = []
        self._frozen_statistics = frozen_statistics
        self._spec, self._fills = spec, fills
        self._owned = owned
        self._state = state
        self._leaves: dict[Tensor, Tensor] = {}
        self._declared = 0
        self._prepare: Callable[[int, Tensor], Tensor] = lambda index, parameter: parameter

    def add_blob(
        self,
        shape: Sequence[Dim],
        filler: Message | None = None,
        *,
        value: ArrayLike = 0,
        gradient: bool = True,
    ) -> Tensor:
        """The layer's next parameter, named `<layer>/param:<i>`.

        It starts from `filler`, a `FillerParameter`, or else from `value`. Without `gradient`,
        no solver changes it.
        """
        owned, index = self._owned, self._declared
        self._declared += 1
        if index == len(owned.parameters):
            dims = constant_shape(tuple(shape))
            start = Start("constant", {"value": value}) if filler is None else Start.of(filler)
            owned.add(self._spec, dims, start, gradient)
            if self._fills:
                owned.parameters[index].fill()
            elif owned.parameters[index].unfilled:
                start.check(dims)
        require_same_shape(
            tuple(shape),
            owned.shapes[index],
            "a bottom of this size needs weights of shape {}, but they have shape {}",
            *(tuple(shape), owned.shapes[index]),
            fix="give the input the channels and size that the net was built for, as "
            "(batch, channels, height, width); or stop before this layer with end=",
        )
        leaf = owned.parameters[index].tensor
        tensor = self._state.get(leaf, leaf).reshape(owned.shapes[index])
        self._leaves[tensor] = leaf
        return self._prepare(index, tensor)

    def preparing(self, prepare: Callable[[int, Tensor], Tensor]) -> Self:
        """Make `add_blob` return `prepare(index, parameter)`, and return this context.

        With it, a fork can change the weights that one of BVLC's layers computes with.
        """
        self._prepare = prepare
        return self

    def carried(self, shape: Sequence[Dim]) -> Tensor:
        """State that one forward pass leaves to the next. It starts at 0, and is in no file."""
        index = len(self.carried_leaves)
        if index == len(self._owned.carried):
            self._owned.carried.append(Storage((0,)))
        leaf = Tensor.leaf(tuple(shape), FLOAT32, self._owned.carried[index])
        self.carried_leaves.append(leaf)
        self._leaves[leaf] = leaf
        return leaf

    def counter(self) -> Callable[[int, int], int]:
        """A counter for a host layer, which snapshots save.

        The result, `advance(step, period)`, returns the count and then adds `step` modulo `period`.
        """
        storage = self.carried((1,)).storage
        assert storage is not None
        storage.write(np.zeros(1))

        def advance(step: int, period: int) -> int:
            count = int(storage.read()[0])
            storage.write(np.array([(count + step) % period]))
            return count

        return advance

    def update(self, blob: Tensor, value: Tensor) -> None:
        """Give a tensor from `add_blob` or `carried` a new value after each forward pass."""
        leaf = self._leaves[blob]
        self.updates[leaf] = value.reshape(leaf.shape)

    def uses_stored_statistics(self, stated: bool | None) -> bool:
        """Whether a batch normalisation uses its running statistics, and not the batch's.

        `freeze_bn` decides, then `stated`, the prototxt's setting, and then the phase.
        """
        if self._frozen_statistics is None and stated is not None:
            return stated
        return self._frozen_statistics or not self.training

    def random_stream(self) -> Tensor:
        """The generator state for this pass's random numbers. It advances after each pass."""
        self._owned.stream = self._owned.stream or new_stream()
        stream = self._leaf_for(self._owned.stream)
        self.updates[stream] = advanced(stream)
        return stream

    def constant(self, values: Callable[[], Array]) -> Tensor:
        """The layer's fixed array, which is in no weights file. `values` is called only once."""
        if self._owned.constant is None:
            self._owned.constant = Storage.of(as_array(values(), None, "a constant"))
        return self._leaf_for(self._owned.constant)

    def first_sizes(self, sizes: Shape) -> list[int]:
        """The values that the symbolic `sizes` had when the net was built.

        They are stored as the layer's one `constant`, so a layer cannot use both.
        """
        return list(
            self.constant(lambda: np.array(constant_shape(sizes), np.int64)).get_value().tolist()
        )

    def _leaf_for(self, storage: Storage) -> Tensor:
        leaf = Tensor.leaf(storage.shape, storage.dtype, storage)
        return self._owned.leaves.setdefault(storage, leaf)

    def origin(self, field: str) -> Origin | None:
        """Where `field`, a path such as "pooling_param.pad", stands in the prototxt."""
        return self.error("", field).origin

    def error(self, message: str, field: str = "", fix: str | None = None) -> NetError:
        return self._spec.error(message, field, fix=fix)
