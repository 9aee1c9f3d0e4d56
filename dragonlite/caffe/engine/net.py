"""`Net`, as pycaffe spells it."""

from __future__ import annotations

import functools
import operator
import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy as np
from numpy.typing import ArrayLike

from dragonlite.base.attributes import read_only
from dragonlite.base.collector import collector_paused
from dragonlite.base.files import StrPath
from dragonlite.base.lazy import cached_property
from dragonlite.caffe.engine.assembly import Assembly
from dragonlite.caffe.engine.blob import Blob
from dragonlite.caffe.engine.engine import Engine
from dragonlite.caffe.engine.grids import is_quantized, set_grids
from dragonlite.caffe.engine.layer import SourceLayer
from dragonlite.caffe.engine.mode import chosen_device
from dragonlite.caffe.engine.naming import Naming
from dragonlite.caffe.engine.parameters import Parameter
from dragonlite.caffe.engine.python_layer import Layer
from dragonlite.caffe.engine.reading import read_definition
from dragonlite.caffe.engine.scripted import ScriptedNet
from dragonlite.caffe.engine.tables import BlobVec, Table
from dragonlite.caffe.engine.transfer import (
    load_embedded_weights,
    load_weights,
    save_caffemodel,
    save_hdf5,
    save_int8,
    share_weights,
)
from dragonlite.caffe.formats.definition import NetDefinition
from dragonlite.caffe.formats.layer_spec import PHASES
from dragonlite.caffe.formats.stated_fork import fork_scope
from dragonlite.core.arrays import as_array
from dragonlite.core.memory import Array
from dragonlite.core.storage import Storage
from dragonlite.errors import (
    BadIndexError,
    NetError,
    ShapeError,
    UnknownNameError,
    blaming,
    did_you_mean,
    warn,
)
from dragonlite.graph.scopes import Device, Mode, chosen_precision, recorded_mode_scope
from dragonlite.nn.model import Model, Prediction
from dragonlite.runtime.gpu_arrays import is_on_gpu, write_blob

if TYPE_CHECKING:
    from dragonlite.caffe.engine.parallel import NCCL
    from dragonlite.graph.tensor import Tensor
    from dragonlite.graph.workspace import Workspace

_Outputs = str | Sequence[str | Blob] | None


_DATA = operator.attrgetter("data_storage")
_EDIT_THE_FILE = "change the prototxt, and make another net"


class _Unstated(int):
    """A default that can be told from the same number when a caller gives that."""


_LEVEL = _Unstated(0)


class Net(Model):
    """A net from a prototxt. Its tensors join `workspace` if one is given.

    `fork` names the fork of Caffe that the net is from, where the prototxt does not show it.
    The older `Net(file, weights, phase)` works too, and so does a phase of "TRAIN" or "TEST".

    `net(*feeds, outputs=None, **blobs)` is the net as part of a scripted graph. `feeds` stand for
    the tops of its Input and data layers, in order, and `blobs` for any blobs by name. It gives
    the tensors of the blobs that `outputs` names, or else of the net's outputs.
    """

    layers: list[Layer] = read_only(_EDIT_THE_FILE)
    layer_dict: Table[Layer] = read_only(_EDIT_THE_FILE)
    blobs: Table[Blob] = read_only("write to net.blobs[name].data")
    params: Table[BlobVec] = read_only("call net.share_with(other), or net.copy_from(file)")
    blob_loss_weights: Table[float] = read_only("write a loss's weight to net.blobs[name].diff")
    bottom_names: Table[list[str]] = read_only(_EDIT_THE_FILE)
    top_names: Table[list[str]] = read_only(_EDIT_THE_FILE)
    #: A solver's `ignore_shape_mismatch`: layers whose stored weights do not fit keep their own.
    _skips_misfits = False

    def __init__(
        self,
        network_file: StrPath,
        phase: int | StrPath | None = None,
        level: int = _LEVEL,
        stages: Sequence[str] | None = None,
        weights: StrPath | None = None,
        *,
        workspace: Workspace | None = None,
        fork: str | None = None,
    ):
        phase = _phase_number(phase)
        if isinstance(phase, str | os.PathLike):
            if level is _LEVEL:
                warn("the net was given no phase, so it runs as TEST", "add caffe.TEST or TRAIN")
            weights, phase, level = phase, PHASES.index("TEST") if level is _LEVEL else level, 0
            phase = _phase_number(phase)
        if phase not in range(len(PHASES)):
            raise NetError(
                f"the phase is {phase!r}", fix="write Net(file, caffe.TEST, weights=...)"
            )
        state = {"phase": phase, "level": level, "stage": list(stages or ())}
        with collector_paused(), fork_scope(fork):
            self._set_up(read_definition(network_file, phase, state), workspace)
            if weights is not None:
                self.copy_from(weights)
            self._assembly.fill()

    @cached_property
    def workspace(self) -> Workspace:
        """Where the names of blobs and `<layer>/param:<i>` resolve, also with `_grad` added."""
        return self._assembly.naming.workspace

    def _set_up(
        self,
        definition: NetDefinition,
        workspace: Workspace | None = None,
        shared: Sequence[Parameter] = (),
    ) -> None:
        self._assembly = net = Assembly(
            definition, Naming(definition.name, workspace), shared=shared
        )
        if not shared:
            load_embedded_weights(net.layers)
        self._engine = Engine(net, self)
        self._turn, self._maker = self._engine.turn, threading.get_ident()
        self._precision = chosen_precision()
        mode = Mode(PHASES[definition.phase])
        self._scripted = ScriptedNet(net, mode)
        self._engine.observers.debug_info = definition.debug_info
        self.layers = list(net.models)
        self._layer_names = [layer.name for layer in net.layers]
        self._positions = {name: n for n, name in reversed(list(enumerate(self._layer_names)))}
        self.layer_dict = Table(
            "layer_dict", ((x.name, x.public) for x in net.layers), _EDIT_THE_FILE
        )
        handles = ((name, self._scripted.handle(x, self._turn)) for name, x in net.blobs.items())
        self.blobs = Table("blobs", handles, "write net.blobs[{}].data[...] = array")
        self.params = Table("params", ((x.name, x.public.blobs) for x in net.layers if x.blobs), "")
        weights = ((name, net.loss_weights[name]) for name in net.blobs)
        fix = "a loss's weight is its diff: write net.blobs[{}].diff[...] = weight"
        self.blob_loss_weights = Table("blob_loss_weights", weights, fix)
        self.inputs = [blob.name for blob in net.inputs]
        self.outputs = [blob.name for blob in net.outputs]
        bottoms = ((x.name, list(x.spec.header.bottom)) for x in net.layers)
        self.bottom_names = Table("bottom_names", bottoms, _EDIT_THE_FILE)
        tops = ((x.name, list(x.spec.header.top)) for x in net.layers)
        self.top_names = Table("top_names", tops, _EDIT_THE_FILE)
        # Published scripts use pycaffe's private members too.
        self._blob_names, self._blobs = list(net.blobs), BlobVec(self.blobs.values())
        self._blob_loss_weights = list(self.blob_loss_weights.values())
        self._inputs, self._outputs = self._numbers(self.inputs), self._numbers(self.outputs)

    def replica(self) -> Self:
        """The same net for another thread: blobs of its own, and this net's weights and code.

        Its inputs start with the shapes that they have here. Hooks and callbacks are not copied.
        """
        twin = type(self).__new__(type(self))
        with recorded_mode_scope(Mode(precision=self._precision)):
            twin._set_up(self._assembly.definition, shared=self._engine.parameters)
        models: list[tuple[Model, Model]] = [(twin, self)]
        models += zip(twin.layers, self.layers, strict=True)
        for copy, model in models:
            if model._frozen_statistics is not None:  # or it would update the shared statistics
                copy._freeze_statistics(model._frozen_statistics)
        pairs = zip(twin._engine.layers, self._engine.layers, strict=True)
        set_grids(twin._engine.layers, {x: y.public._grids for x, y in pairs if y.public._grids})
        added = {name: x for name, x in vars(self).items() if not hasattr(Net, name)}
        vars(twin).update(added | vars(twin))  # such as a Classifier's transformer
        resized = [name for name in twin.inputs if twin.blobs[name].shape != self.blobs[name].shape]
        for name in resized:
            twin.blobs[name].reshape(*self.blobs[name].shape)
        if resized:
            twin.reshape()
        return twin

    def _build(self, *feeds: Any, outputs: _Outputs = None, **blobs: Any) -> Any:
        from dragonlite.graph.tensor import Tensor

        places, own = self._scripted.feeds, self._assembly.blobs
        given = dict(zip(places, feeds, strict=False))
        given |= {own[self._blob(name).name]: x for name, x in blobs.items()}
        if len(feeds) > len(places) or not all(isinstance(x, Tensor) for x in given.values()):
            message = f"the net is called on tensors for {[blob.name for blob in places]}"
            raise NetError(message, fix="give other blobs by name; for arrays, use forward()")
        names = [outputs] if isinstance(outputs, str) else outputs or self.outputs
        handles = {handle: own.get(name, handle) for name, handle in self.blobs.items()}
        asked = [x if isinstance(x, Blob) else self._blob(x) for x in names]
        wanted = [handles.get(blob, blob) for blob in asked]
        tensors = self._scripted.connect(given, wanted)
        single = isinstance(outputs, str) or (outputs is None and len(wanted) == 1)
        return tensors[wanted[0]] if single else [tensors[blob] for blob in wanted]

    def _predict(self, inputs: Sequence[Tensor], labels: Tensor) -> Prediction:
        from dragonlite.caffe.engine.prediction import predict

        call = functools.partial(Model.__call__, self)  # a subclass may have its own __call__
        return predict(self._assembly, call, self._scripted.feeds, inputs, labels)

    def _device(self) -> Device:
        return chosen_device()

    def _children(self) -> dict[str, Model]:
        layers: dict[str, Model] = {}
        for number, layer in enumerate(self._engine.layers):
            if not layer.spec.automatic:
                layers[f"{layer.name}#{number}" if layer.name in layers else layer.name] = (
                    layer.public
                )
        return layers

    def _own_state(self) -> dict[str, Tensor]:
        return {}

    def _numbers(self, blob_names: Iterable[str]) -> list[int]:
        return [self._blob_names.index(name) for name in blob_names]

    def _bottom_ids(self, layer: int) -> list[int]:
        return self._numbers(self._engine.layers[layer].spec.header.bottom)

    def _top_ids(self, layer: int) -> list[int]:
        return self._numbers(self._engine.layers[layer].spec.header.top)

    def _forward(self, start: int, end: int) -> float:
        """Run the layers with these numbers, both included, and return their loss."""
        self._turn.run(self._engine.forward, layers := self._numbered(start, end))
        return self._engine.loss(layers)

    def _backward(self, start: int, end: int) -> None:
        self._turn.run(self._engine.backward, self._numbered(end, start))

    def _numbered(self, first: int, last: int) -> range:
        if not all(0 <= number < len(self.layers) for number in (first, last)):
            fix = f"use numbers from 0 to {len(self.layers) - 1}"
            raise BadIndexError(f"the net has no layers {first, last}", fix=fix)
        return range(first, last + 1)

    def forward(
        self,
        blobs: Iterable[str] | None = None,
        start: str | None = None,
        end: str | None = None,
        **inputs: ArrayLike,
    ) -> dict[str, Array]:
        """Run the layers from `start` to `end`, both included, on the inputs given by name.

        Returns the live data of the net's outputs (or of `end`'s tops) and of `blobs`. Any
        thread but the one that made the net gets copies, which no other can overwrite.
        """
        first = 0 if start is None else self._position(start)
        stop = len(self._layer_names) if end is None else self._position(end) + 1
        names = self.outputs if end is None else self.top_names[end]
        wanted = list(map(self._blob, [*names, *blobs] if blobs else names))
        return self._turn.run(self._run_forward, range(first, stop), wanted, inputs)

    def _run_forward(
        self, layers: range, wanted: list[Blob], inputs: Mapping[str, ArrayLike]
    ) -> dict[str, Array]:
        if inputs:
            self._feed(inputs, self.inputs, "inputs", lambda blob: blob.data_storage)
        self._engine.forward(layers, list(map(_DATA, wanted)))
        return self._for_caller({blob.name: blob.data for blob in wanted})

    def backward(
        self,
        diffs: Iterable[str] | None = None,
        start: str | None = None,
        end: str | None = None,
        **outputs: ArrayLike,
    ) -> dict[str, Array]:
        """Run backward from layer `start` down to `end`, from the outputs' diffs given by name.

        Returns the live diffs of the net's inputs (or of `end`'s bottoms) and of `diffs`.
        """
        first = len(self._layer_names) - 1 if start is None else self._position(start)
        last = 0 if end is None else self._position(end)
        names = [*(self.inputs if end is None else self.bottom_names[end]), *(diffs or ())]
        wanted = [self._blob(name) for name in names]

        def run() -> dict[str, Array]:
            self._feed(outputs, self.outputs, "outputs", lambda blob: blob.diff_storage)
            self._engine.backward(range(last, first + 1))
            return self._for_caller({blob.name: blob.diff for blob in wanted})

        return self._turn.run(run)

    def _for_caller(self, live: dict[str, Array]) -> dict[str, Array]:
        """The live arrays for the thread that made the net; copies if other threads use it."""
        if threading.get_ident() == self._maker and not self._turn.shared:
            return live
        return {name: array.copy() for name, array in live.items()}

    def forward_all(
        self, blobs: Sequence[str] | None = None, **inputs: ArrayLike
    ) -> dict[str, Array]:
        """`forward` over any number of samples. The results are copies."""
        from dragonlite.caffe.engine.batching import over_batches

        def run(batch: dict[str, Array]) -> list[dict[str, Array]]:
            return [self.forward(blobs, None, None, **batch)]

        return self._turn.run(over_batches, run, inputs, self._batch_size())[0]

    def forward_backward_all(
        self,
        blobs: Sequence[str] | None = None,
        diffs: Sequence[str] | None = None,
        **arrays: ArrayLike,
    ) -> tuple[dict[str, Array], dict[str, Array]]:
        """`forward` and `backward` over any number of inputs and output diffs."""
        from dragonlite.caffe.engine.batching import over_batches

        def run(batch: dict[str, Array]) -> list[dict[str, Array]]:
            inputs = {name: batch[name] for name in self.inputs if name in batch}
            seeds = {name: batch[name] for name in self.outputs if name in batch}
            return [
                self.forward(blobs, None, None, **inputs),
                self.backward(diffs, None, None, **seeds),
            ]

        values, gradients = self._turn.run(over_batches, run, arrays, self._batch_size())
        return values, gradients

    def reshape(self) -> None:
        """Shape every blob for the inputs as they are now. A forward pass does this anyway."""
        self._turn.run(self._engine.reshape)

    def clear_param_diffs(self) -> None:
        self._turn.run(self._engine.clear_parameter_diffs)

    def copy_from(self, weights_file: StrPath) -> None:
        """Load the layers that have the same names in a caffemodel, an HDF5 or an int8 file."""
        with self._turn.lock:
            load_weights(self._engine.layers, weights_file, self._skips_misfits)

    def load_hdf5(self, weights_file: StrPath) -> None:
        """The same as `copy_from`, which tells the formats apart by their contents."""
        Net.copy_from(self, weights_file)  # a subclass's copy_from may call this

    def share_with(self, other: Net) -> None:
        """Use `other`'s very weights in the layers that have the same names."""
        with self._turn.lock:
            share_weights(self._engine.layers, other._engine.layers)

    def save(self, weights_file: StrPath) -> None:
        """Write a caffemodel; or, if the name ends with .int8, the file of a quantised net."""
        with self._turn.lock:
            if os.fspath(weights_file).endswith(".int8"):
                save_int8(self._engine.layers, weights_file)
            else:
                save_caffemodel(self._engine.layers, self._engine.name, weights_file)
                self._warn_if_quantized()

    def save_hdf5(self, weights_file: StrPath) -> None:
        with self._turn.lock:
            save_hdf5(self._engine.layers, weights_file)
            self._warn_if_quantized()

    def _warn_if_quantized(self) -> None:
        if is_quantized(self._engine.layers):
            fix = "to keep the net in int8, call save with a name that ends with .int8"
            warn("the file holds the weights in float32, with no calibration", fix)

    def set_input_arrays(self, data: Array, labels: Array) -> None:
        """Give the MemoryData layer its samples. It keeps the arrays themselves."""
        from dragonlite.caffe.data import MemorySource

        for layer in self._engine.layers:
            if isinstance(layer, SourceLayer) and isinstance(layer.source, MemorySource):
                with blaming(layer.spec.origin):
                    return layer.source.reset(data, labels)
        raise NetError(
            "the net has no MemoryData layer", fix="write to net.blobs[name].data instead"
        )

    def before_forward(self, callback: Callable[[int], Any]) -> None:
        """Call `callback` with each layer's number. A net with callbacks fuses no layers."""
        self._engine.observers.callbacks["before_forward"].append(callback)

    def after_forward(self, callback: Callable[[int], Any]) -> None:
        self._engine.observers.callbacks["after_forward"].append(callback)

    def before_backward(self, callback: Callable[[int], Any]) -> None:
        self._engine.observers.callbacks["before_backward"].append(callback)

    def after_backward(self, callback: Callable[[int], Any] | NCCL) -> None:
        from dragonlite.caffe.engine.parallel import NCCL

        if not isinstance(callback, NCCL):  # gradients are averaged once, just before the update
            self._engine.observers.callbacks["after_backward"].append(callback)

    def __reduce__(self) -> NoReturn:
        raise NetError(
            "a net cannot be pickled or copied",
            fix="net.replica() shares its weights; for a copy of them, use save and copy_from",
        )

    def _repr_svg_(self) -> str:
        """The net's diagram, for notebooks."""
        from dragonlite.caffe.survey.built import survey_built
        from dragonlite.caffe.survey.diagram import net_diagram
        from dragonlite.report.svg import as_svg

        return as_svg(net_diagram(self._engine.name, survey_built(self._engine.layers)))

    def _batch_size(self) -> int:
        """The length of the first input's first axis, whatever its number of axes."""
        shape = self.blobs[next(iter(self.inputs or self.blobs))].shape
        return shape[0] if shape else 1

    def _position(self, name: str) -> int:
        if name not in self._positions:
            fix = did_you_mean(str(name), self.layer_dict) or "net.layer_dict has the names"
            raise _UnknownLayerError(f"the net has no layer named {name!r}", fix=fix)
        return self._positions[name]

    def _blob(self, name: str) -> Blob:
        if name not in self.blobs:
            fix = did_you_mean(str(name), self.blobs) or "net.blobs has the names"
            raise UnknownNameError(f"the net has no blob named {name!r}", fix=fix)
        return self.blobs[name]

    def _feed(
        self,
        given: Mapping[str, ArrayLike],
        names: Sequence[str],
        role: str,
        storage_of: Callable[[Blob], Storage],
    ) -> None:
        """Write the `given` arrays into the blobs `names`, which are the inputs or the outputs."""
        if given and set(given) != set(names):
            message = f"arrays were given for {sorted(given)}, but the {role} are {list(names)}"
            raise NetError(message, fix="give all of them, or none")
        for name, value in given.items():
            storage = storage_of(self.blobs[name])
            if type(value) is not np.ndarray and is_on_gpu(value):
                write_blob(value, storage, f"the array for {name!r}")
                continue
            array = as_array(value, storage.dtype, f"the array for {name!r}")
            if array.shape == storage.shape:
                storage.write(array)
                continue
            if array.shape[:1] != storage.shape[:1] or not _spreads(array.shape, storage.shape):
                raise ShapeError(
                    f"the array for {name!r} has shape {array.shape}, "
                    f"but the blob has {storage.shape}",
                    fix=f"call net.blobs[{name!r}].reshape(*array.shape) first, or use forward_all",
                )
            storage.write(np.broadcast_to(array, storage.shape))


def _phase_number(phase: Any) -> Any:
    """The number of a phase that is given by name, as Dragon does. Other values pass through."""
    named = isinstance(phase, str) and phase.upper() in PHASES
    return PHASES.index(phase.upper()) if named and not os.path.isfile(phase) else phase


def net_from(definition: NetDefinition) -> Net:
    net = Net.__new__(Net)
    net._set_up(definition)
    net._assembly.fill()
    return net


def engine_of(net: Net) -> Engine:
    """The net's engine. It is no public attribute, since scripts give nets their own."""
    return net._engine


class _UnknownLayerError(UnknownNameError, ValueError):
    """Also a ValueError, since pycaffe looks layers up with `list.index`."""


def _spreads(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    """Whether `shape` broadcasts to `target`."""
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(a in (1, b) for a, b in pairs)
