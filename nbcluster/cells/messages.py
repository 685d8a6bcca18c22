"""What the notebook sends for a cell, and what comes back."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nbcluster.cells.analysis.mentions import Mentions
from nbcluster.cells.objects.patches import Patch
from nbcluster.cells.objects.replica import Selection
from nbcluster.cells.profile import Profile
from nbcluster.errors import ClusterError
from nbcluster.process_state import encoding
from nbcluster.process_state.encoding import State
from nbcluster.values.exceptions import Raised
from nbcluster.values.pickling import Pickled

LARGE = 64_000_000
"""A new value of more bytes than this stays in the cluster."""
SMALL = 32_000
"""A pickle of fewer bytes than this is sent again rather than kept."""
PATCHES = "<patches>"
"""In an input that updates a workspace's replicas, the name of the list of patches."""


def is_variable(name: str) -> bool:
    """Pickles also carry things that no code can name, under names in angle brackets."""
    return not name.startswith("<")


def class_name(cls: type) -> str:
    """What one of the notebook's classes is sent as, whether or not a variable is bound to it."""
    return f"<class {id(cls)}>"


def is_class_name(name: str) -> bool:
    return name.startswith("<class ")


@dataclass
class Input:
    """Variables that share objects, as one pickle."""

    key: str
    """A worker that has a replica under this key does not load the pickle."""
    names: dict[str, str]
    """For each name in the notebook, its name in the pickle."""
    payload: int | None = None
    """Which of the cell's payloads; None if the workspace has the replica."""
    updates: list[str] = field(default_factory=list)
    """The keys of the workspace's replicas that it replaces. It borrows their objects, and patches them."""
    objects: Selection = field(default_factory=Selection)
    """With `updates`, the new replica's objects, among those of the old ones and then the pickle's."""
    in_notebook: bool = True
    """Whether the notebook has these objects, so that changes can be written back into them."""
    stay: list[str] = field(default_factory=list)
    """The names that stay in the cluster if they change, as new values of their size would."""
    borrowed: str = ""
    """For a value from a store, the name of the input with the notebook's objects that it holds."""
    has_classes: bool = False
    """It has the notebook's classes as they are now, which replace older definitions in the worker."""
    reusable: bool = False
    """Whether the worker may use a replica from an earlier cell instead, if that has not changed."""
    is_optional: bool = False
    """The cell may do without it, so a failure to load it is raised only where one of its names is used."""


@dataclass
class Retained:
    """All that a worker may keep from earlier cells."""

    names: list[str] = field(default_factory=list)
    keys: list[str] = field(default_factory=list)


@dataclass
class CellRequest:
    id: str
    code: str
    filename: str
    flags: int = 0
    """The `__future__` features in force."""
    result_name: str = ""
    """What the last expression's value is called; empty if it is not wanted."""
    inputs: list[Input] = field(default_factory=list)
    residents: dict[str, str] = field(default_factory=dict)
    """For each name that the cell reads whose value lives only in its workspace, its name there."""
    unusable: dict[str, ClusterError] = field(default_factory=dict)
    only_deleted: list[str] = field(default_factory=list)
    always_bound: list[str] = field(default_factory=list)
    sources: dict[str, str] = field(default_factory=dict)
    modules: list[str] = field(default_factory=list)
    limit: int | None = LARGE
    """The largest value that comes back at once; None if nothing is to come back."""
    retained: Retained | None = None
    """None makes a workspace keep every variable, and report each as new."""
    keep_for: float = 0.0
    """The idle seconds for which a plain worker is kept if a result cannot be pickled. With 0 it is not."""
    warm_for: float = 0.0
    """The idle seconds for which a plain worker keeps the cell's stored values on its GPUs."""
    widgets: bool = False
    is_one_of_many: bool = False
    profile: bool = False
    generators: State | None = None
    """The notebook's generators of random numbers, or seeds for them. None leaves a workspace's alone."""
    returns_generators: bool = False
    own_settings: list[tuple[str, str]] = field(default_factory=list)
    """The entries and keys whose values a workspace keeps, as the notebook could not take them."""


class Changes(NamedTuple):
    """What became of an input."""

    patches: list[Patch]
    values: dict[str, Any]
    """The new objects of the names whose old ones cannot be written into."""


def changes_name(key: str) -> str:
    return f"<changes {key}>"


@dataclass
class Result:
    """New values and changes to inputs that share objects, as one pickle."""

    about: dict[str, str]
    """By name, a few words on the value."""
    payload: Any = None
    """A `Pickled`, or a Ref to one. None if it is kept in the workspace, or is lost."""
    borrowed: list[int] = field(default_factory=list)
    """The numbers of the inputs' objects that it holds."""
    lenders: list[str] = field(default_factory=list)
    """The keys of those inputs."""
    in_place: list[str] = field(default_factory=list)
    """The names that still have the object that the cell was given."""
    stays: bool = False
    is_resident: bool = False
    """If it stays, it lives on in this process. In a kept worker, the payload is then a backup."""
    size: int = 0
    is_larger: bool = False
    """It was measured only as far as it took to see that it stays."""
    gpu: bool = False
    mentions: Mentions = field(default_factory=Mentions)
    """Its names are those that must go wherever it is used."""
    classes: list[str] = field(default_factory=list)
    """The names of the notebook's classes in it."""
    unpicklable: str = ""
    holders: list[str] = field(default_factory=list)
    """The names of its containers and instances, which a function that is handed them may change."""
    attributes: dict[str, list[str]] = field(default_factory=dict)
    """By name, what completion offers while the value is not in the notebook."""
    spent: bool = False
    """Nothing is lost with it, as with a closed file."""


class NewReplica(NamedTuple):
    """Variables that a workspace keeps and that the notebook is about to have too."""

    key: str
    names: list[str]
    """Empty if nothing takes the place of the old replicas."""
    objects: Selection
    """Its objects, among those of the inputs and then those of each result that comes back."""
    replaces: list[str]


class KeptWorker(NamedTuple):
    id: str
    gpus: tuple[int, ...]
    has_loaded_cuda: bool
    """Until then, it can still be given GPUs."""


@dataclass
class InStep:
    """The variables of a rank that `DistributedDataParallel` should have kept like the other ranks'."""

    models: dict[str, str] = field(default_factory=dict)
    """For each input that it wrapped, and each wrapper, a digest of the parameters."""
    followers: dict[str, list[str]] = field(default_factory=dict)
    """For each optimizer, scheduler or parameter of those models, the names of the models."""
    trainers: list[str] = field(default_factory=list)
    """Those that hold a model, but are handed it again whenever they are to train it."""


@dataclass
class Outcome:
    node: str = ""
    kept: KeptWorker | None = None
    """Given if the worker is no workspace's, and yet keeps the cell's variables."""
    warm_worker: str = ""
    """Its id, if it keeps the cell's stored values on its GPUs."""
    has_gpu: bool = False
    gpu_has_failed: bool = False
    worker: str = ""
    was_killed: bool = False
    """Its code did not stop, so its process is ending. A workspace's first hands over its values."""
    results: list[Result] = field(default_factory=list)
    deleted: list[str] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)
    """The keys of the inputs that may have changed."""
    not_loaded: list[str] = field(default_factory=list)
    """The keys of the optional inputs that could not be loaded."""
    replicas: list[NewReplica] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    written: list[str] = field(default_factory=list)
    """For one of many copies, the files in the notebook's folder that it wrote anew."""
    is_in_a_mirror: bool = False
    in_step: InStep = field(default_factory=InStep)
    settings: encoding.Changes = field(default_factory=dict)
    generators: encoding.Changes = field(default_factory=dict)
    error: Raised | None = None
    was_interrupted: bool = False
    """Whether an interrupt came in time to reach the cell's code, which may have caught it."""
    shown: tuple[dict[str, Any], dict[str, Any]] | None = None
    """The last expression's value, formatted where it is."""
    afterwards: list[tuple[str, dict[str, Any]]] = field(default_factory=list)
    """Displays that belong after the value or the traceback: figures."""
    profile: Profile | None = None


class Export(NamedTuple):
    """Values of a workspace, for the notebook."""

    pickled: Pickled
    mentions: Mentions
    lenders: list[str]
    """The keys of the replicas whose objects it holds."""
    replica: NewReplica
