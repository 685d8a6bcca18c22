"""What a name is bound to when its value is somewhere else, or when there is one for each copy of a cell."""

from collections.abc import Callable, ItemsView, KeysView, Mapping, ValuesView
from typing import Any, NoReturn

from nbcluster.errors import ClusterError


class Home:
    """Where values are. As it stands, it is nowhere, and `problem` says what became of them."""

    where = ""
    subject: Any = None
    """The Ref that `nbc.why` should be asked about."""

    def __init__(self, problem: ClusterError | None = None) -> None:
        self._problem = problem

    def problem(self, name: str) -> ClusterError | None:
        """Why the value cannot be fetched, as far as is known without asking the cluster."""
        return self._problem and type(self._problem)(*self._problem.args)

    def fetch(self, name: str, limited: bool = True) -> Any:
        """`limited` applies `fetch_limit`."""
        raise self.problem(name) or NotImplementedError

    def fallback(self, stand_in: "RemoteVariable") -> Any:
        """What its name may yet be bound to again."""
        return stand_in


class RemoteVariable:
    """Stands in the notebook for a value that stayed in the cluster: a large, GPU or unpicklable one.

    A remote cell that reads the name gets the value. A local cell that reads it fetches it first, and so
    does `%cluster fetch NAME`. Reached in any other way, as through `globals()`, it raises an error.
    """

    _name: str
    _home: Home
    _about: str

    def __init__(self, name: str, home: Home, about: str) -> None:
        vars(self).update(_name=name, _home=home, _about=about, _subject=home.subject)

    def _facts(self) -> dict[str, str]:
        problem = self._home.problem(self._name)
        facts = {"Name": self._name, "Value": self._about, "Where": self._home.where}
        facts["Note"] = str(problem or "A cell that reads it gets the value.")
        return {label: text for label, text in facts.items() if text}

    def _refusal(self) -> ClusterError:
        return self._home.problem(self._name) or ClusterError(
            f"`{self._name}` is {self._home.where}, and this use of it cannot be seen in the cell's code. "
            f"Name it in the cell, or run `%cluster fetch {self._name}` first."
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
        return []

    def __reduce__(self) -> tuple[Any, ...]:
        return _itself, (self._home.fetch(self._name),)

    def __eq__(self, other: object) -> bool:
        return other is self or self._refuse()

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        problem = self._home.problem(self._name)
        return f"<RemoteVariable {self._name}: {problem or f'{self._about}, {self._home.where}'}>"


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


def lost(name: str, about: str, problem: ClusterError) -> RemoteVariable:
    return RemoteVariable(name, Home(problem), about)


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
            value = self._entries[key] = value._home.fetch(value._name)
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
