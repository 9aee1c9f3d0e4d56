"""What the runtime asks of a back end."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from dragonlite.core.dtypes import DType
from dragonlite.core.memory import Array, Memory, Unchanging
from dragonlite.core.ports import Ports
from dragonlite.core.sizes import Sizes
from dragonlite.core.storage import Storage

if TYPE_CHECKING:
    from dragonlite.compiler.plan import Plan
    from dragonlite.compiler.task import Task

#: Called with the memory of the inputs; of the outputs and what `Ports` keep; and what they take.
Run: TypeAlias = Callable[[Sequence[Memory], Sequence[Memory], Unchanging], None]


class Call(NamedTuple):
    """A `Run` with its arguments."""

    run: Run
    inputs: Sequence[Memory]
    outputs: Sequence[Memory]
    taken: Unchanging


class Transfer(NamedTuple):
    """A copy of bytes. With each repeat, either side may move on by so many bytes."""

    source: Memory
    target: Memory
    nbytes: int
    source_step: int = 0
    target_step: int = 0


class LossScale:
    """The power of two by which programs multiply gradients before they round them to float16."""

    def __init__(self, factor: float):
        self.factor = Storage.of(np.array(factor, np.float32))
        #: Whether any program has needed it.
        self.is_used = False


#: The scale of the training step that is running its passes, if one is.
current_loss_scale: ContextVar[LossScale | None] = ContextVar("loss scale", default=None)


class Program(Protocol):
    """Compiled kernels that run one after another, for any sizes."""

    @property
    def ports(self) -> Ports: ...

    @property
    def plan(self) -> Plan | None:
        """What it was compiled from, unless it was not compiled or has been through the cache."""

    def bind(self, sizes: Sizes) -> Run:
        """Fix the sizes. This compiles nothing."""


class Backend(ABC):
    """Compiles graphs for one device, and runs them there."""

    #: "reference", "cpu" or "cuda".
    name: str
    #: How many times an `Executable` has run on it.
    runs = 0
    #: All that its programs depend on besides their task. None if they cannot be stored.
    identity: str | None = None
    #: Whether it has `repeat`.
    repeats = False

    def honours(self, precision: str) -> bool:
        """Whether it has kernels for this narrow precision. If not, it computes in float32."""
        return False

    @abstractmethod
    def compile(self, task: Task) -> Sequence[Program]:
        """The preparations, and then a program for each part of the task."""

    def repeat(self, items: Sequence[Call | Transfer], times: int) -> None:
        """Do all of `items` in turn, so many times, with next to no Python between them."""
        raise NotImplementedError

    def copy(self, source: Memory, target: Memory) -> None:
        """Copy between memories of one size, within the device."""
        target.host(write=True)[: source.nbytes] = source.host(write=False)[: source.nbytes]

    def synchronize(self) -> None:  # noqa: B027
        """Wait for the work that it has been given. On the host, that has ended already."""


class Communicator(Protocol):
    """Joins the accelerators of several ranks."""

    def add_up(self, storages: Sequence[Storage]) -> None:
        """Replace each value by its sum over the ranks."""

    def any(self, flag: Storage) -> None:
        """Make a boolean true on all ranks if it is on any."""

    def average(self, storages: Sequence[Storage]) -> None:
        """Replace each value by its mean over the ranks, as soon as the device has computed it."""


class Accelerator(Backend):
    """A back end whose device has memory of its own, and runs ahead of the host."""

    @abstractmethod
    def launch_together(self, action: Callable[[], None]) -> None:
        """Call `action`, and give the device all the programs that it runs as one launch."""

    @abstractmethod
    def read_later(self, storages: Sequence[Storage]) -> Callable[[], list[Array]]:
        """Start to copy their present values to the host. The result waits for those."""

    @abstractmethod
    def adopt(self, array: Any, dtype: DType | None, what: str) -> Any:
        """Another library's array on this device, checked to fit `dtype`, for `copy_in`."""

    @abstractmethod
    def copy_in(self, adopted: Any, storage: Storage) -> None:
        """Give `storage` the shape and the value of an adopted array."""

    @abstractmethod
    def copy_out(self, storage: Storage) -> Any:
        """The value of `storage`, as a new array on this device."""

    @abstractmethod
    def peer_name(self) -> str:
        """What tells the device from others on its machine, or "" if it cannot `join` them."""

    @abstractmethod
    def new_job(self) -> bytes:
        """A name under which ranks can `join` each other."""

    @abstractmethod
    def join(self, job: bytes, rank: int, size: int) -> Communicator:
        """Wait for the other ranks of `job`."""
