"""The global generators of random numbers: those of `random`, numpy and torch."""

import ctypes
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from nbcluster.process_state import encoding
from nbcluster.process_state.encoding import State
from nbcluster.process_state.entry import Entry, memory_of
from nbcluster.process_state.registry import SEED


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
        self._carried: tuple[object, bytes | None] = None, None

    def _last_seeding(self, torch: Any) -> object:
        """torch notes each seeding that it has put off until a GPU is first used."""
        tracker = torch.cuda._lazy_seed_tracker
        return tracker.manual_seed_all_cb, tracker.manual_seed_cb

    def get(self, torch: Any) -> Any:
        seeding, on_gpu = self._carried
        if torch.cuda.is_initialized():
            on_gpu = _bytes_of(torch.cuda.get_rng_state())
        elif seeding != self._last_seeding(torch):
            on_gpu = None
        return _bytes_of(torch.get_rng_state()), on_gpu

    def set(self, torch: Any, state: tuple[bytes, bytes | None]) -> None:
        on_host, on_gpu = (each and torch.frombuffer(bytearray(each), dtype=torch.uint8) for each in state)
        torch.set_rng_state(on_host)
        if torch.cuda.device_count():
            torch.cuda.manual_seed_all(torch.initial_seed())
            if on_gpu is not None:
                torch.cuda.set_rng_state(on_gpu)
        self._carried = self._last_seeding(torch), state[1]

    def seed(self, torch: Any, seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        self._carried = None, None
        if torch.cuda.device_count():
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
