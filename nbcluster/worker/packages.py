"""Giving work its packages: those that it asks for, and in an environment of ours, the notebook's."""

import contextlib
import importlib.util
import os
import site
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

from nbcluster import caches, system
from nbcluster._imports import when_imported
from nbcluster.errors import ClusterError
from nbcluster.process_state import environment, folders
from nbcluster.protocol import messages as m
from nbcluster.protocol import peers as p
from nbcluster.worker.channel import WorkerClient

_TRAVELLERS = (
    "PIL", "jax", "lightgbm", "matplotlib", "numpy", "pandas", "polars", "pyarrow", "scipy", "sklearn",
    "tensorflow", "torch", "transformers", "xarray", "xgboost",
)  # fmt: skip
"""Libraries whose pickles may load wrongly, or not at all, in another version."""


class Packages:
    def __init__(self, client: WorkerClient) -> None:
        self._client = client
        self.node, self.has_gpus = "", False
        self._origin: p.Origin | None = None
        self._notebooks: p.Installed | None = None
        self._asked_for: tuple[str, ...] = ()
        self._chosen = ""
        """The layer that has those."""
        self.is_built = caches.is_built_environment()
        self._tried: dict[str, str] = {}
        """By module, why it could not be installed. Empty if it was."""
        self._lock = threading.RLock()
        if self.is_built:
            sys.meta_path.append(self)

    def follow(self, origin: p.Origin) -> None:
        """The list is fetched ahead, as detached work may import something when the notebook has gone."""
        before, self._origin = self._origin, origin
        if before and (before.client, before.installations) == (origin.client, origin.installations):
            return
        importlib.invalidate_caches()
        self._notebooks, self._tried = None, {}
        if (origin.machine, origin.prefix) != (system.machine_id(), sys.prefix) or self.is_built:
            self._installed()
            for name in _TRAVELLERS:
                when_imported(name, partial(self._compare, name))

    def _installed(self) -> p.Installed:
        if self._notebooks is None and self._origin:
            with contextlib.suppress(LookupError):
                ask = self._client.replies.ask_peer(self._origin.client, p.ListInstalled())
                with self._waiting_for("the notebook to list its packages"):
                    self._notebooks = ask(None)
        return self._notebooks or p.Installed([], {})

    @contextlib.contextmanager
    def _waiting_for(self, what: str = "") -> Iterator[Callable[[str], None]]:
        def say(text: str) -> None:
            self._client.send(m.Activity(text))

        try:
            say(what)
            yield say
        finally:
            say("")

    def _providers(self, module: str) -> list[p.Package]:
        notebooks = self._notebooks or p.Installed([], {})
        names = notebooks.modules.get(module, ())
        return [package for package in notebooks.packages if package.name in names] if names else []

    def _tell(self, text: str) -> None:
        if self._origin and not self._client.ended:
            with contextlib.suppress(LookupError, ClusterError):
                self._client.replies.ask_peer(self._origin.client, p.Tell(self._client.work.tag(), text))(5)

    def _compare(self, name: str, module: ModuleType) -> None:
        theirs = {package.version.partition("+")[0]: package.name for package in self._providers(name)}
        own = str(vars(module).get("__version__", "")).partition("+")[0]
        is_chosen = bool(self._chosen) and str(vars(module).get("__file__")).startswith(self._chosen)
        if theirs and own and own not in theirs and not is_chosen:
            version, package = next(iter(theirs.items()))
            self._tell(
                f"Node {self.node} has {package} {own}, and the notebook has {version}. Its values may load "
                f"wrongly, or not at all. `--packages {package}=={version}` gives work the notebook's."
            )

    # Layers.

    def add(self, requirements: tuple[str, ...]) -> None:
        """A worker serves only work with the same `packages`, so they are added before any is imported."""
        if requirements and not self._asked_for:
            self._installed()
            try:
                self._chosen = self._add_layer(list(requirements), first=True)
            except ClusterError as error:
                text = f"{', '.join(requirements)} could not be installed on node {self.node}. uv says:"
                raise ClusterError(f"{text}\n{error}") from None
            self._asked_for = requirements

    def _add_layer(self, requirements: list[str], first: bool) -> str:
        from nbcluster.packages import builds, layers

        recipe = builds.recipe(
            requirements, self._notebooks.packages if self._notebooks else [], self.has_gpus
        )
        try:
            with self._waiting_for() as say:
                place = str(layers.get(recipe, say))
        except OSError as error:
            raise ClusterError(f"{error}. Set XDG_CACHE_HOME there to a folder with room.") from None
        before = sys.path.copy()
        site.addsitedir(place)
        added, sys.path[:] = [entry for entry in sys.path if entry not in before], before
        folders.add_own_entries(added, first)
        importlib.invalidate_caches()
        # For the programs that the work starts.
        paths = {"PYTHONPATH": place, "PATH": os.path.join(place, "bin")}
        environment.extend_paths(paths, first)
        return place

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        """It is asked last, so only for what is missing."""
        if not (packages := self._providers(name)) or threading.current_thread().name == "nbcluster-reader":
            return None
        with self._lock:
            if name not in self._tried:
                self._tried[name] = self._install(packages)
        return PathFinder.find_spec(name, path)

    def _install(self, packages: list[p.Package]) -> str:
        from nbcluster.packages import builds

        fetchable = [each for each in packages if not builds.is_from_a_folder(each)]
        if not fetchable:
            return (
                f"the notebook has {packages[0].name} from a folder or file, which no node can fetch. "
                "Put its source on the notebook's sys.path, and it is sent along"
            )
        requirements = builds.requirements(fetchable, self.has_gpus)
        try:
            self._add_layer(requirements, first=False)
        except ClusterError as error:
            text = f"{', '.join(requirements)} could not be installed on node {self.node}. uv says:\n{error}"
            self._tell(text)  # The import may be an optional one, whose failure changes what a library does.
            return text
        return ""

    def install(self, modules: Iterable[str]) -> None:
        """Another Python that the work starts, as with `!python train.py`, cannot install what it imports."""
        for name in sorted(modules) if self.is_built else ():
            if self._providers(name) and name not in sys.modules:
                importlib.util.find_spec(name)

    def advice(self, module: str) -> str:
        """What to do about a module that could not be imported."""
        top = module.partition(".")[0]
        if problem := self._tried.get(module) or self._tried.get(top):
            return problem
        if self.is_built:
            return "the notebook does not have it either; use %pip install, or --packages"
        if (packages := self._providers(top)) and top not in sys.modules:
            name, version = packages[0].name, packages[0].version.partition("+")[0]
            return f"install it there, or add `--packages {name}=={version}`"
        return "install it there, or name its package with --packages"
