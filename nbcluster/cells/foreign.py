"""Objects that set themselves up for one process, and which of them have since been loaded in another."""

import sys
import weakref
from collections.abc import Callable, Iterable
from types import CodeType
from typing import Any

from nbcluster.cells.analysis.mentions import mentions_of
from nbcluster.errors import SerializationError
from nbcluster.values.introspection import class_attribute, derives_from

TRAINER = "transformers.trainer.Trainer"
ARGUMENTS = "transformers.training_args.TrainingArguments"
ACCELERATOR = "accelerate.accelerator.Accelerator"
LIGHTNING_TRAINERS = (
    "lightning.pytorch.trainer.trainer.Trainer",
    "pytorch_lightning.trainer.trainer.Trainer",
)
FABRIC = "lightning.fabric.fabric.Fabric"
_KINDS = (TRAINER, ARGUMENTS, ACCELERATOR, FABRIC, *LIGHTNING_TRAINERS)
_MODULES = [kind.rpartition(".")[0] for kind in _KINDS]

_loaded: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
on_load: list[Callable[[list[Any]], None]] = []
"""Each is shown the objects of variables that have just been loaded. What it does counts as no change."""


def is_trainer(kind: type) -> bool:
    """Whether it is Hugging Face's. Every object of a result is asked, so the cheap tests come first."""
    is_possible = "transformers.trainer" in sys.modules and class_attribute(kind, "training_step") is not None
    return is_possible and derives_from(kind, TRAINER)


def note_loaded(objects: list[Any]) -> None:
    for act in on_load:
        act(objects)
    if not any(module in sys.modules for module in _MODULES):
        return
    kinds = {id(kind): kind for kind in map(type, objects)}
    if wanted := {key for key, kind in kinds.items() if derives_from(kind, *_KINDS)}:
        _loaded.update((id(obj), obj) for obj in objects if id(type(obj)) in wanted)


def is_foreign(obj: Any) -> bool:
    return id(obj) in _loaded


def refuse_training(codes: Iterable[CodeType], namespace: dict[str, Any]) -> None:
    """In a worker. The notebook cannot refuse a `Trainer` that has followed its model to a GPU."""
    words = {word for code in codes for word in mentions_of(code).words} if _loaded else set()
    for name in sorted(words & namespace.keys()) if "train" in words else ():
        if is_trainer(type(namespace[name])) and is_foreign(namespace[name]):
            raise SerializationError(
                f"`{name}` was made in the notebook, and cannot train in another process. Nothing has run. "
                "Move the lines that make it and its TrainingArguments into this cell."
            )
