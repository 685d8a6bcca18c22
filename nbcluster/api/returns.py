"""`num_returns=`: a Ref for each of the values that a task or a call returns.

The work pickles each value apart. For each, a task that reserves nothing picks out its bytes without loading
them. So a part never passes through the caller, and is computed again like any result if it is lost.
"""

import functools
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any

from nbcluster.api import calls
from nbcluster.client.refs import Ref, client_of, name_of
from nbcluster.protocol.amounts import a_kind, parse_count
from nbcluster.protocol.request import Request
from nbcluster.values import pickling
from nbcluster.values.pickling import Pickled, Sealed

_REQUEST = Request(cpus=0, retries=2, is_brief=True)


def parse(value: Any, streams: bool) -> int:
    if value is None or (streams and value == "streaming"):
        return 1
    count = parse_count("num_returns", value, least=1)
    if streams and count > 1:
        raise ValueError("A generator takes no num_returns. Its .remote() gives a Ref for each item.")
    return count


def split(result: Any, count: int, name: str) -> list[Pickled]:
    """In the worker."""
    if not isinstance(result, Iterable) or isinstance(result, str | Mapping):
        raise TypeError(f"{name} has num_returns={count}, but returned {a_kind(result)}. Return a tuple.")
    values = list(islice(result, count + 1))
    if len(values) != count:
        given = "more" if len(values) > count else len(values)
        raise ValueError(f"{name} has num_returns={count}, but returned {given}.")
    return [pickling.dumps(each, f"The result of {name}", f"result[{n}]") for n, each in enumerate(values)]


def _take(parts: list[Pickled], index: int) -> Sealed:
    return Sealed(parts[index])


@functools.cache
def _pickled_take() -> Pickled:
    return pickling.dumps(_take)


def parts_of(whole: Ref[Any], count: int) -> list[Ref[Any]]:
    client, name = client_of(whole), f"part of {name_of(whole)}"
    origin, runtime_env = client.frontend.origin(client.id), client.runtime_env()
    task_spec = calls.define(
        client, "task", name, _REQUEST, origin, runtime_env, _pickled_take(), True, takes_part=True
    )
    return [
        client.submit(task_spec, name, *calls.arguments(name, (whole, index), {}), users=True)
        for index in range(count)
    ]
