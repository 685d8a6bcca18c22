"""Saying what is on a GPU that has run out of memory."""

from collections.abc import Iterator, Mapping
from typing import Any

from nbcluster.cells.objects import referents
from nbcluster.client.client import Client
from nbcluster.protocol import messages as m
from nbcluster.protocol.amounts import listed, show_ids, show_size
from nbcluster.protocol.states import ActorState
from nbcluster.values import arrays, tensors

_MOST_LOOKED_AT = 50_000


def has_run_out(error: BaseException | None) -> bool:
    """torch, CuPy and RMM name the class so; JAX and TensorFlow give XLA's code."""
    while error:
        if type(error).__name__ in ("OutOfMemoryError", "ResourceExhaustedError"):
            return True
        if type(error).__name__.endswith("RuntimeError") and "RESOURCE_EXHAUSTED" in str(error):
            return True
        error = error.__context__
    return False


def _sizes(variables: Mapping[str, Any]) -> dict[str, int]:
    """An array counts for the first variable that holds it."""
    sizes, seen = {}, set[int]()
    for name, value in variables.items():
        held = list(referents.reachable([value], _MOST_LOOKED_AT).values())
        held += [each.grad for each in held if tensors.is_plain(type(each)) and each.is_leaf]
        new = {id(each): each for each in held if id(each) not in seen and arrays.is_on_gpu(each)}
        seen.update(new)
        if new:
            sizes[name] = sum(map(arrays.size_of, new.values()))
    return sizes


def _other_users(client: Client, allocation: m.Allocation, own_actor: str) -> Iterator[str]:
    gpus = set(allocation.gpus)
    for actor in client.ask(m.ListActors()):
        is_there = actor.node == allocation.node and not gpus.isdisjoint(actor.gpu_ids)
        if is_there and actor.state != ActorState.DEAD and actor.id != own_actor:
            yield f"{actor.kind} {actor.name!r}"
    for node in client.ask(m.ListNodes()):
        if node.alive and node.name == allocation.node:
            if others := sum(gpu.others for gpu in node.gpus if gpu.index in gpus):
                yield f"other programs ({show_size(others)})"


def describe(client: Client, allocation: m.Allocation, actor: str, variables: Mapping[str, Any]) -> str:
    largest_first = sorted(_sizes(variables).items(), key=lambda each: -each[1])
    held = [
        f"`{f'Out[{name[1:]}]' if name[:1] == '_' and name[1:].isdecimal() else name}` ({show_size(size)})"
        for name, size in largest_first
    ]
    text = f"GPU {show_ids(allocation.gpus)} of node {allocation.node} ran out of memory. "
    text += f"These variables are on it: {listed(held)}." if held else "No variable of this work is on it."
    if others := listed(_other_users(client, allocation, actor)):
        return f"{text} It is also used by {others}."
    return text
