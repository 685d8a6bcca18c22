"""The commands of `%cluster`."""

import difflib
import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from IPython.display import display

from nbcluster.api import config, detached, machines, session, stacks, state, trace_file
from nbcluster.api.tables import Text
from nbcluster.client.refs import Ref
from nbcluster.jupyter.execution.run import CellRun
from nbcluster.jupyter.magics import flags
from nbcluster.jupyter.notebook import Notebook
from nbcluster.jupyter.variables.versions import version_of
from nbcluster.launch import left_running
from nbcluster.protocol import messages as m
from nbcluster.protocol.amounts import listed, parse_count, plural
from nbcluster.protocol.request import as_flag
from nbcluster.values.introspection import module_name


@dataclass(frozen=True)
class Command:
    run: Callable[..., Any]
    """Takes the notebook, the words and the flags."""
    usage: str = ""
    """Its words. Those in brackets may be left out, and one that ends in `...` may be repeated."""
    options: Collection[str] | None = ()
    switches: Collection[str] = ()
    only_looks: bool = False
    """It says that there is no cluster, where others would start one."""

    @property
    def flags(self) -> list[str]:
        return [as_flag(option) for option in (*(self.options or ()), *self.switches)]


def _start(notebook: Notebook, **options: Any) -> Text:
    session.start(options, as_flag)
    return _status(notebook)


def _connect(notebook: Notebook, cluster: Any) -> Text:
    session.connect(cluster)
    return _status(notebook)


def _stop(notebook: Notebook, discard: bool = False) -> Text:
    active = session.active
    session.shutdown(discard=discard)
    if active is None:
        return Text("No cluster is running.")
    text = "Left the cluster, which keeps running." if active.cluster_file else "The cluster has stopped."
    return Text("\n".join([text, *_left_running()]))


def _status(notebook: Notebook) -> Text:
    active = session.active
    if active is None:
        text = "No cluster is running. The first remote cell starts one, and so does %cluster start."
        return Text("\n".join([text, *_left_running()]))
    if active.client.lost:
        return Text(active.client.lost)
    nodes, resources = [node for node in state.nodes() if node.alive], state.resources()
    which = f"Cluster {active.cluster_file.stem!r}" if active.cluster_file else "A private cluster"
    lines = [f"{which} with {plural(len(nodes), 'node')}."]
    for name, total in resources.total.items():
        if total and name != "memory":
            simulated = name == "gpus" and any(gpu.simulated for node in nodes for gpu in node.gpus)
            noun = {"cpus": "CPUs", "gpus": "GPUs"}.get(name, name) + " (simulated)" * simulated
            lines.append(f"{noun}: {resources.free[name]:g} of {total:g} free")
    for pool in active.client.ask(m.ListPools()):
        lines.append(f"Pool {pool.pool}: {pool.error or pool.failure or pool.status or 'idle'}")
    if workspaces := notebook.workspaces.by_name:
        lines.append(f"Workspaces: {listed(workspaces)}")
    if kept := [name for each in notebook.kept.alive for name in notebook.kept.names_in(each)]:
        lines.append(f"Kept alive in workers: {listed(kept)}")
    if cells := notebook.background.unfinished:
        lines.append(f"In the background: {listed(each.label for each in cells)}")
    if (peers := session.peers_of(active.client)) and peers.has_mirrors and peers.staying.files:
        lines.append(f"Large files on nodes: {listed(it.path for it in peers.staying.files.values())}")
    return Text("\n".join([*lines, *_left_running()]))


def _left_running() -> list[str]:
    return [
        f"Detached on {machine.node} ({machine.kind}): {listed(machine.workspaces)}. "
        f"It is given back {detached.lifetime(machine)}."
        for machine in left_running.listing()
    ]


def _meant(notebook: Notebook, word: Any) -> list[Any]:
    """The Refs, handles or background cells that a word stands for, or else the word."""
    value: Any = notebook.variables.namespace.get(word) if isinstance(word, str) else word
    if (version := version_of(value)) and version.producer:
        return [run for run in notebook.background.unfinished if run.cell is version.producer]
    things = list(value) if type(value) in (list, tuple, set) else [value]
    if things and all(module_name(type(each)).startswith("nbcluster.") for each in things):
        things = [each for each in things if not hasattr(each, "__wrapped__")]
        if things:
            return things
    word = f"In[{word}]" if str(word).isdecimal() else str(word)
    return [each for each in notebook.background.unfinished if word in (each.label, each.name)] or [word]


def _why(notebook: Notebook, word: Any = None) -> Text:
    lines = []
    for thing in [None] if word is None else _meant(notebook, word)[:10]:
        if isinstance(thing, CellRun):
            thing = thing.name if thing.tasks.refs else thing.label
        lines.append(state.why(thing))
    return Text("\n".join(lines))


def _stack(notebook: Notebook, word: Any = None) -> Any:
    if word is None:
        return stacks.stack()
    return stacks.stack(
        [each.label if isinstance(each, CellRun) else each for each in _meant(notebook, word)]
    )


def _timeline(notebook: Notebook, path: Any) -> Text:
    if os.path.isfile(os.path.expanduser(str(path))) and not str(path).endswith(".json"):
        raise ValueError(
            f"{path} exists, and only a .json file is replaced. Name another, such as trace.json."
        )
    trace = session.client().ask(m.GetTrace())
    try:
        trace_file.write(trace, str(path))
    except OSError as error:
        raise ValueError(f"{path} cannot be written: {error.strerror}.") from None
    earlier = f" The {trace.forgotten:,} before those are no longer known." if trace.forgotten else ""
    return Text(
        f"Wrote {plural(len(trace.attempts), 'piece')} of work to {path}.{earlier} "
        "Open it at https://ui.perfetto.dev."
    )


def _workspaces(notebook: Notebook) -> Any:
    """Detached ones may run on without a cluster."""
    if (absence := session.why_absent()) and not left_running.listing():
        return Text(absence)
    return notebook.workspaces.listing()


def _cancel(notebook: Notebook, word: Any = None) -> Text:
    if session.active is None or session.why_absent():
        return Text(session.why_absent() or "No cluster is running.")
    runs, count = notebook.background.unfinished, 0
    by_id = [run for run in runs if any(ref.id == str(word) for ref in run.tasks.awaited())]
    for thing in [*reversed(runs), ""] if word is None else by_id or _meant(notebook, word):
        if isinstance(thing, CellRun):
            thing.cancel()
            count += 1
        elif isinstance(thing, Ref | str):
            count += session.client().ask(m.CancelMatching(state.subject_of(thing)))
        else:
            raise ValueError(
                f"cancel takes a task, a cell or a call. Use nbc.kill() or .remove() for {thing!r}."
            )
    if word is not None and not count:
        raise ValueError(
            f"No unfinished work is called {str(word)!r}. `%cluster tasks` lists it all, "
            "and nbc.kill ends an actor."
        )
    return Text(f"Cancelled {plural(count, 'piece')} of work.")


def _logs(notebook: Notebook, node: Any = "", lines: Any = 40) -> Text:
    count = parse_count("--lines", lines, least=1)
    try:
        logs = state.ask_nodes(session.client(), m.ReadLog, str(node))
    except LookupError as error:
        raise ValueError(str(error)) from None
    return Text(
        "\n\n".join("\n".join([f"{name}:", *text.splitlines()[-count:]]) for name, text in logs.items())
    )


def _fetch(notebook: Notebook, *words: Any) -> None:
    """A word that is no variable is a file's path or a glob. With no words, it is all large files."""
    namespace, variables, patterns = notebook.variables.namespace, [], []
    for word in map(str, words):
        names = [name for name in word.split(",") if name]
        if all(name in namespace for name in names):
            variables += names
        else:
            patterns.append(os.path.normpath(word))
    peers = session.peers_of(session.active.client) if session.active else None
    if peers and peers.has_mirrors and (patterns or not words):
        patterns = peers.fetch(patterns)
    if patterns:
        unknown = next(name for name in patterns[0].split(",") if name not in namespace)
        raise ValueError(f"The notebook has no variable `{unknown}`, and no node has such a file for it.")
    notebook.variables.fetch_names(variables)


def _output(notebook: Notebook, cell: Any = None) -> None:
    notebook.background.show_output(None if cell is None else notebook.background.number_of(cell))


def _wait(notebook: Notebook, *cells: Any) -> None:
    notebook.background.wait(list(map(notebook.background.number_of, cells)) or None)


def _close(notebook: Notebook, name: Any, discard: bool = False) -> None:
    notebook.workspaces.close(str(name), discard)


def _keep(notebook: Notebook, name: Any) -> Text:
    workspace = notebook.keep(str(name))
    return Text(
        f"That worker is now workspace {workspace.name!r}, and reserves {workspace.describe()} until "
        f"`%cluster close {workspace.name}`. Run its cells with `%%remote -w {workspace.name}`."
    )


def _attach(notebook: Notebook, name: Any) -> Text:
    names = notebook.attach(str(name))
    return Text(f"Attached to {str(name)!r}, and bound {listed(names, most=20) or 'no variables'}.")


def _add(notebook: Notebook, kind: Any, /, **options: Any) -> Text:
    pool = machines.add(str(kind), options, as_flag)
    return Text(
        f"Added pool {pool!r}. Its nodes join as they start; `%cluster remove {pool}` gives them back."
    )


def _remove(notebook: Notebook, name: Any, force: bool = False) -> None:
    machines.remove(str(name), force, as_flag)


COMMANDS = {
    "start": Command(
        _start,
        options=[name for name in config.INIT_OPTIONS if name != "pin_kernel"],
        switches=["pin_kernel"],
    ),
    "connect": Command(_connect, "CLUSTER"),
    "stop": Command(_stop, switches=["discard"]),
    "status": Command(_status),
    "nodes": Command(lambda _: state.nodes(), only_looks=True),
    "workers": Command(lambda _: state.workers(), only_looks=True),
    "tasks": Command(lambda _: state.tasks(), only_looks=True),
    "actors": Command(lambda _: state.actors(), only_looks=True),
    "groups": Command(lambda _: state.groups(), only_looks=True),
    "workspaces": Command(_workspaces),
    "why": Command(_why, "[WHAT]", only_looks=True),
    "stack": Command(_stack, "[WHAT]", only_looks=True),
    "timeline": Command(_timeline, "FILE", only_looks=True),
    "logs": Command(_logs, "[NODE]", ["lines"], only_looks=True),
    "output": Command(_output, "[CELL]"),
    "wait": Command(_wait, "[CELL...]"),
    "cancel": Command(_cancel, "[WHAT]"),
    "fetch": Command(_fetch, "[NAME-OR-PATH...]"),
    "keep": Command(_keep, "NAME"),
    "close": Command(_close, "WORKSPACE", switches=["discard"]),
    "attach": Command(_attach, "WORKSPACE"),
    "add": Command(_add, "KIND", None),
    "remove": Command(_remove, "POOL-OR-NODE", switches=["force"]),
}


def run(notebook: Notebook, line: str) -> Any:
    words = flags.split(line, notebook.variables.namespace)
    if not words:
        from nbcluster.jupyter.panel import Panel, panel

        # Shown at once, so that later lines of the cell can be watched.
        return display(Panel() if session.why_absent() else panel())
    name = words[0].flag or str(words[0].value)
    if name.lstrip("-") in ("help", "h"):
        return print(
            "\n".join(f"%cluster {each} {command.usage}".rstrip() for each, command in COMMANDS.items())
        )
    if name not in COMMANDS:
        close = difflib.get_close_matches(name, COMMANDS, n=1)
        hint = f"Did you mean {close[0]}?" if close else f"The commands are {', '.join(COMMANDS)}."
        raise ValueError(f"%cluster has no command {name!r}. {hint}")
    command = COMMANDS[name]
    loose, options = flags.parse(words[1:], command.options, command.switches)
    least = bool(command.usage) and not command.usage.startswith("[")
    if len(loose) < least or (len(loose) > bool(command.usage) and "..." not in command.usage):
        usage = " ".join(filter(None, [name, command.usage, *(f"[{flag}]" for flag in command.flags)]))
        raise ValueError(f"Use it as: %cluster {usage}")
    if command.only_looks and (absence := session.why_absent()):
        return print(absence, *_left_running(), sep="\n")
    answer = command.run(notebook, *loose, **options)
    if isinstance(answer, Text) and name != "why":
        print(answer)
        answer = None
    if name in ("cancel", "wait"):
        notebook.fetcher.go_on()
    return answer
