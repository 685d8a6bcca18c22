"""Names that share a mutable object make one parcel. Pickled apart, an optimizer would lose its model."""

import gc
import io
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from nbcluster.cells import tracking
from nbcluster.cells.pickler import Borrowing, CellPickler, Mentions, ModuleAttribute, Namespace, Token
from nbcluster.cells.tracking import Kind
from nbcluster.values import culprit, tensors
from nbcluster.values.pickling import Pickled, is_flat
from nbcluster.values.runtime_env import is_installation

_NAMED_CONSTANTS = (Kind.FUNCTION, Kind.WRAPPER)
_BOUND_TO_PROCESS = {
    "DistributedDataParallel": "it belongs to a process group",
    "TemporaryDirectory": "its folder is removed when the cell ends",
}
"""Results that can be pickled, but are of no use anywhere else."""
MOST_UNPICKLED = 100_000
"""How many objects of a value that cannot be pickled whole are looked at, to find what it shares."""


@dataclass(eq=False)
class Parcel:
    values: dict[str, Any]
    pickled: Pickled | None = None
    """None if pickling failed, or was only a trial."""
    error: Exception | None = None
    size: int = 0
    whole: bool = True
    """False if the trial stopped at its limit, so that the size is larger still."""
    gpu: bool = False
    tracked: list[Any] = field(default_factory=list)
    memo: dict[int, Any] = field(default_factory=dict)
    """Every object in the pickle, by id. It keeps them alive, so that no id is used again."""
    borrowed: list[Token] = field(default_factory=list)
    classes: list[type] = field(default_factory=list)
    mentions: Mentions = field(default_factory=Mentions)

    def outline(self) -> bytes | None:
        return tracking.outline(self.tracked, self.memo)


class _TooLarge(Exception):
    pass


class _LimitedFile(io.BytesIO):
    limit = sys.maxsize

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > self.limit:
            raise _TooLarge
        return super().write(data)


class _Trial(CellPickler):
    """Only weighs what would be slow to pickle: GPU memory, and arrays past the limit."""

    limit = sys.maxsize
    skipped = 0

    def reducer_override(self, obj: Any) -> Any:
        if reason := _BOUND_TO_PROCESS.get(type(obj).__name__):
            raise TypeError(reason)
        on_gpu = tensors.on_gpu(obj)
        if on_gpu or tracking.kind_of(obj) in (Kind.ARRAY, Kind.TENSOR):
            size = getattr(obj, "nbytes", 0)
            if on_gpu or size > self.limit:
                self.gpu |= on_gpu
                self.skipped += size or 1
                return tuple, ()
        return super().reducer_override(obj)


class _BorrowingTrial(_Trial, Borrowing):
    pass


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Copying a memo makes a tuple for each object, and each few hundred would start a collection."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _as_sent(name: str, value: Any, namespace: Namespace) -> Any:
    """What `from module import name` gave stays that module's, if the module is an installed one."""
    maker = type(value).__module__
    if maker in ("builtins", "__main__") or tracking.kind_of(value) in (Kind.ARRAY, Kind.CLASS):
        return value
    for module_name, module in sys.modules.copy().items():
        attributes = vars(module) if type(module) is types.ModuleType else {}
        theirs = name
        if module_name == maker:  # Under any name, as after `rc = plt.rcParams`.
            theirs = next((key for key, each in attributes.items() if each is value and key[0] != "_"), name)
        if attributes.get(theirs) is value and attributes is not namespace:
            path = attributes.get("__file__")
            if module_name in sys.builtin_module_names or (path and is_installation(path)):
                return ModuleAttribute(module_name, theirs)
    return value


def pack(
    values: Mapping[str, Any],
    namespace: Namespace,
    tokens: Mapping[int, Token] | None = None,
    trial_limit: int | None = None,
) -> Parcel:
    """Pickle the values, and then the list of their tracked objects.

    Objects in `tokens` are borrowed, not pickled. With `trial_limit` it does no more work than it takes
    to find that the parcel is larger than that, or holds GPU memory.
    """
    parcel = Parcel(dict(sorted(values.items())))
    sent = {name: _as_sent(name, value, namespace) for name, value in parcel.values.items()}
    pickler: Any
    if trial_limit is None:
        pickler = (Borrowing if tokens else CellPickler)(namespace)
    else:
        file = _LimitedFile()
        pickler = (_BorrowingTrial if tokens else _Trial)(namespace, file)
        pickler.limit = file.limit = trial_limit
    pickler.tokens = tokens
    with _collector_paused():
        try:
            pickler.add(sent)
            if all(map(is_flat, sent.values())):
                parcel.memo = {id(value): value for value in sent.values() if id(value) not in (tokens or ())}
            else:
                parcel.memo = {key: obj for key, (_, obj) in pickler.memo.copy().items()}
            parcel.tracked = tracking.walk(sent.values(), parcel.memo)
            pickler.add(parcel.tracked)
        except _TooLarge:
            parcel.whole = False
        except Exception as error:
            parcel.error = error.with_traceback(None)
    pickled, skipped = pickler.result(), getattr(pickler, "skipped", 0)
    parcel.size = max(pickled.size + skipped, 0 if parcel.whole else (trial_limit or 0) + 1)
    parcel.gpu, parcel.classes, parcel.mentions = pickler.gpu, pickler.classes, pickler.mentions
    parcel.borrowed = list(pickler.borrowed)
    if parcel.error or not parcel.whole:
        found = tracking.walk(sent.values(), None, MOST_UNPICKLED)
        parcel.borrowed += [tokens[id(obj)] for obj in found if id(obj) in tokens] if tokens else []
        parcel.tracked = [obj for obj in found if id(obj) not in (tokens or ())]
        parcel.memo = {id(obj): obj for obj in parcel.tracked}
    elif not skipped:
        parcel.pickled = pickled
    return parcel


def why_unpicklable(parcel: Parcel, namespace: Namespace) -> str:
    path, kind = culprit.find(parcel.values, lambda value: _Trial(namespace).add(value))
    return f"`{path}` is a {kind} ({type(parcel.error).__name__}: {parcel.error})"


def sharing(parcels: Sequence[Parcel]) -> list[list[Parcel]]:
    """The parcels in groups, such that no two groups share a mutable object."""
    leader = {parcel: parcel for parcel in parcels}

    def find(parcel: Parcel) -> Parcel:
        while leader[parcel] is not parcel:
            leader[parcel] = leader[leader[parcel]]
            parcel = leader[parcel]
        return parcel

    def join(among: Sequence[Parcel], shareable: Callable[[Parcel], Iterable[Any]]) -> None:
        owners = {id(obj): parcel for parcel in among for obj in shareable(parcel)}
        for parcel in among:
            for owner in {owners[key] for key in owners.keys() & parcel.memo.keys()}:
                leader[find(owner)] = find(parcel)

    if len(parcels) > 1:
        join(
            parcels, lambda it: (obj for obj in it.tracked if not isinstance(obj, type | types.FunctionType))
        )
        # A function or a tuple keeps its identity too, unless that would tie it to a large value.
        light = [parcel for parcel in parcels if parcel.pickled and parcel.size < 1_000_000]
        join(
            light,
            lambda it: (each for each in it.values.values() if tracking.kind_of(each) in _NAMED_CONSTANTS),
        )
    groups: dict[Parcel, list[Parcel]] = {}
    for parcel in parcels:
        groups.setdefault(find(parcel), []).append(parcel)
    return list(groups.values())


def values_of(group: Sequence[Parcel]) -> dict[str, Any]:
    return {name: value for parcel in group for name, value in parcel.values.items()}
