"""The global generators of random numbers: those of `random`, numpy and torch."""

import ctypes
import inspect
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from nbcluster.process_state import encoding
from nbcluster.process_state.encoding import State
from nbcluster.process_state.entry import Entry, memory_of
from nbcluster.process_state.registry import SEED

_OnGpus = list[bytes] | int | None
"""Each GPU's state, or the seed that they are to get."""


class _Generator(NamedTuple):
    """Each function takes the module."""

    get: Callable[[Any], Any]
    stamp: Callable[[Any], Any]
    set: Callable[[Any, Any], object]
    seed: Callable[[Any, int], object]
    draw: Callable[[Any], object]
    witness: Callable[[Any, int], Callable[[], bool]]
    """After seeding, gives a function that tells whether other code may have seeded it since."""


def _twin(draw: Callable[[], float], twins_draw: Callable[[], float]) -> Callable[[], bool]:
    """Drawing from a twin is a hundred times as fast as reading the state."""
    return lambda: draw() != twins_draw()


def _get_numpy(random: Any) -> Any:
    return type(random.get_bit_generator()), random.get_state(legacy=False)


def _stamp_numpy(random: Any) -> Any:
    """The default generator has all its state inside two objects, whose memory is far quicker to read."""
    parts = random.mtrand._rand, random.get_bit_generator()
    return list(map(memory_of, parts)) if type(parts[1]) is random.MT19937 else object()


def _set_numpy(random: Any, state: Any) -> None:
    if type(random.get_bit_generator()) is not state[0]:
        random.set_bit_generator(state[0]())
    random.set_state(state[1])


def _words(seed: int) -> list[int]:
    return [seed >> 32, seed & 0xFFFFFFFF]


def _bytes_of(state: Any) -> bytes:
    return ctypes.string_at(state.data_ptr(), state.numel())


class _Torch:
    """A process that has not used a GPU carries the state of the GPU's generator on to one that will."""

    def __init__(self) -> None:
        self._carried: tuple[object, _OnGpus] = None, None

    def _last_seeding(self, torch: Any) -> Any:
        """torch puts each seeding off until a GPU is first used, and keeps the function that will do it."""
        calls = torch.cuda._lazy_seed_tracker.get_calls()
        return calls[-1][0] if calls else None

    def get(self, torch: Any) -> Any:
        seeding, on_gpus = self._carried
        if torch.cuda.is_initialized():
            on_gpus = [_bytes_of(each.get_state()) for each in torch.cuda.default_generators]
        elif (latest := self._last_seeding(torch)) is not seeding:
            on_gpus = inspect.getclosurevars(latest).nonlocals.get("seed")
            self._carried = latest, on_gpus
        return _bytes_of(torch.get_rng_state()), on_gpus

    def set(self, torch: Any, state: tuple[bytes, _OnGpus]) -> None:
        on_host, on_gpus = state
        torch.set_rng_state(torch.frombuffer(bytearray(on_host), dtype=torch.uint8))
        seed, states = (on_gpus, []) if isinstance(on_gpus, int) else (torch.initial_seed(), on_gpus or [])

        def restore() -> None:
            for number, generator in enumerate(torch.cuda.default_generators):
                generator.manual_seed(seed + number * bool(states))
                if number < len(states):
                    generator.set_state(torch.frombuffer(bytearray(states[number]), dtype=torch.uint8))

        # As a seeding, since torch runs those after all else that it has put off, and a later one wins.
        torch.cuda._lazy_call(restore, seed_all=True)
        self._carried = self._last_seeding(torch), on_gpus

    def seed(self, torch: Any, seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        torch.cuda.manual_seed_all(seed)


_torch = _Torch()
_BY_MODULE = {
    "random": _Generator(
        lambda random: random.getstate(),
        lambda random: random.getstate(),
        lambda random, state: random.setstate(state),
        lambda random, seed: random.seed(seed),
        lambda random: random.random(),
        lambda random, seed: _twin(random.random, random.Random(seed).random),
    ),
    "numpy.random": _Generator(
        _get_numpy,
        _stamp_numpy,
        _set_numpy,
        lambda random, seed: random.seed(_words(seed)),
        lambda random: random.random(),
        lambda random, seed: _twin(random.random, random.RandomState(_words(seed)).random),
    ),
    "torch": _Generator(
        _torch.get,
        _torch.get,
        _torch.set,
        _torch.seed,
        lambda torch: torch.rand(1, device="cpu"),
        lambda torch, seed: lambda: torch.initial_seed() != seed,
    ),
}
_witnesses: dict[str, Callable[[], bool]] = {}


def _entry(name: str, generator: _Generator) -> Entry:
    def set_(key: str, value: Any) -> None:
        _witnesses.pop(name, None)
        (generator.seed if key == SEED else generator.set)(sys.modules[name], value)

    def get() -> dict[str, Any]:
        return {"state": generator.get(sys.modules[name])}

    return Entry(name, name, get, set_, lambda: generator.stamp(sys.modules[name]))


ENTRIES = [_entry(name, generator) for name, generator in _BY_MODULE.items()]


def unseed(is_loaded: Callable[[str], bool]) -> None:
    """So that what earlier work seeded does not decide what the next work draws."""
    for name, generator in _BY_MODULE.items():
        if is_loaded(name) and (name not in _witnesses or _witnesses[name]()):
            seed = int.from_bytes(os.urandom(8), "little") >> 1
            generator.seed(sys.modules[name], seed)
            _witnesses[name] = generator.witness(sys.modules[name], seed)


def advance(is_loaded: Callable[[str], bool]) -> None:
    """So that the next streams that are derived from these differ from the last."""
    for name, generator in _BY_MODULE.items():
        if is_loaded(name):
            generator.draw(sys.modules[name])


def derive(state: State, label: str) -> State:
    """Seeds for a stream of its own, which the same state and label give again."""
    import xxhash

    return {
        name: {
            SEED: encoding.encode(xxhash.xxh3_64_intdigest(b"".join(values.values()) + label.encode()) >> 1)
        }
        for name, values in state.items()
    }
