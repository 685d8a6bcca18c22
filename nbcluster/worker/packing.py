"""A result, or an item of a stream, as a value for the head."""

import pickle
import sys
from types import AsyncGeneratorType, GeneratorType
from typing import Any

from nbcluster.client import shipping
from nbcluster.client.client import Client
from nbcluster.errors import SerializationError
from nbcluster.protocol import messages as m
from nbcluster.values import pickling
from nbcluster.values.pickling import ATOMS, Pickled


def is_small_atom(value: Any) -> bool:
    """A class with a metaclass of its own is never an atom, and hashing it could run the user's code."""
    kind = type(value)
    return type(kind) is type and kind in ATOMS and sys.getsizeof(value) < m.INLINE_LIMIT // 2


def pack(client: Client, value: Any, what: str, root: str) -> tuple[m.Value, Pickled | None]:
    """Keep the second until the first has been sent, as it holds the Refs inside."""
    if is_small_atom(value):
        return m.Value(pickle.dumps(value, 5)), None
    if type(value) in (GeneratorType, AsyncGeneratorType):
        raise SerializationError(
            f"{what} is a generator, which cannot be pickled. Make a list of it. Or, for a stream, call "
            ".remote() on a function whose own body has `yield` or `yield from`; a decorator may hide that."
        )
    pickled = pickling.dumps(value, what, root)
    return shipping.pack(client, pickled), pickled
