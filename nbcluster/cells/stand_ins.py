"""What a name is bound to when its value is somewhere else, or when there is one for each copy of a cell."""

from collections.abc import Callable, ItemsView, KeysView, Mapping, Sequence, ValuesView
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol

from nbcluster.errors import ClusterError


class Facts(Protocol):
    """What is known of a value without asking the cluster."""

    name: str
    about: str

    @property
    def where(self) -> str: ...

    @property
    def attributes(self) -> Sequence[str]:
        """The names that completion offers."""

    @property
    def subject(self) -> Any:
        """The Ref that `nbc.why` should be asked about, or None."""

    @property
    def has_successor(self) -> bool:
        """Whether it has been fetched or replaced."""

    def problem(self) -> ClusterError | None:
        """Why it cannot be fetched."""


class RemoteVariable:
    """Stands in the notebook for a value that stayed in the cluster: a large, GPU or unpicklable one.

    A remote cell that reads the name gets the value. A local cell that reads it fetches it first, and so
    does `%cluster fetch NAME`. Reached in any other way, as through `globals()`, it raises an error.
    """

    _version: Facts
    _fetch: Callable[[Any], Any]

    def __init__(self, version: Facts, fetch: Callable[[Any], Any]) -> None:
        """`fetch` takes the version, and gives the value."""
        vars(self).update(_version=version, _fetch=fetch, _subject=version.subject)

    def _facts(self) -> dict[str, str]:
        version = self._version
        facts = {"Name": version.name, "Value": version.about, "Where": version.where}
        facts["Note"] = str(version.problem() or "A cell that reads it gets the value.")
        return {label: text for label, text in facts.items() if text}

    def _refusal(self) -> ClusterError:
        version = self._version
        return version.problem() or ClusterError(
            f"`{version.name}` is {version.where}, and this use of it cannot be seen in the cell's code. "
            f"Name it in the cell, or run `%cluster fetch {version.name}` first."
        )

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise self._refusal()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        # Also an AttributeError, so that inspectors which probe for `shape` carry on.
        error = self._refusal()
        raise type(type(error).__name__, (type(error), AttributeError), {})(*error.args)

    def __dir__(self) -> list[str]:
        return list(self._version.attributes)

    def __reduce__(self) -> tuple[Any, ...]:
        return _itself, (self._fetch(self._version),)

    def __eq__(self, other: object) -> bool:
        return other is self or self._refuse()

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        version = self._version
        state = version.problem() or f"{version.about}, {version.where}"
        return f"<RemoteVariable {version.name}: {state}>"


_OPERATORS = "add sub mul matmul truediv floordiv mod divmod pow lshift rshift and or xor"
_USES = (
    "setattr delattr call bool len iter next reversed contains getitem setitem delitem enter exit "
    "await aiter "
    "anext format int float complex index round abs neg pos invert lt le gt ge array fspath bytes"
)
for _use in (*_USES.split(), *(side + name for name in _OPERATORS.split() for side in ("", "r"))):
    setattr(RemoteVariable, f"__{_use}__", RemoteVariable._refuse)


def _itself(value: Any) -> Any:
    return value


@dataclass
class _Unusable:
    name: str
    error: ClusterError
    about = where = ""
    subject = None
    attributes = ()
    has_successor = False

    def problem(self) -> ClusterError:
        return type(self.error)(*self.error.args)

    def fetch(self) -> NoReturn:
        raise self.problem()


def unusable(name: str, error: ClusterError) -> RemoteVariable:
    """For a worker, in place of a variable that could not be sent. Any use of it raises the error."""
    return RemoteVariable(_Unusable(name, error), _Unusable.fetch)


class Gathered:
    """The values that one name had in each copy of an `--each` or `--ranks` cell.

        loss[0]                 # by rank, node name or "node:gpu"
        min(loss.values())

    It has `len`, `keys()`, `values()` and `items()`. Iterating over it is an error, so that `min(loss)`
    cannot return a rank. A later cell over the same keys gives each copy its own entry.
    """

    def __init__(self, entries: Mapping[Any, Any]) -> None:
        self._entries = dict(entries)

    def __getitem__(self, key: Any) -> Any:
        if key not in self._entries:
            raise KeyError(f"{key!r}; the keys are {list(self._entries)}")
        if type(value := self._entries[key]) is RemoteVariable:
            value = self._entries[key] = value._fetch(value._version)
        return value

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, key: object) -> bool:
        return key in self._entries

    def keys(self) -> KeysView[Any]:
        return self._entries.keys()

    def values(self) -> ValuesView[Any]:
        return {key: self[key] for key in self._entries}.values()

    def items(self) -> ItemsView[Any, Any]:
        return {key: self[key] for key in self._entries}.items()

    def _refuse(self) -> NoReturn:
        raise TypeError(
            f"This name has a value for each of {list(self._entries)[:8]}. "
            "Pick one with [key], or use .values() or .items()."
        )

    __iter__: Callable[..., Any] = _refuse
    __bool__: Callable[..., Any] = _refuse
    __reversed__: Callable[..., Any] = _refuse

    def __repr__(self) -> str:
        return f"Gathered({self._entries!r})"


def entries_of(gathered: Gathered) -> dict[Any, Any]:
    """Its own dict, with stand-ins that have not been fetched."""
    return gathered._entries
