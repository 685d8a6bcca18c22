"""The rows of work: tasks and cells by name with their progress, then actors, workspaces and groups."""

from nbcluster.api import session
from nbcluster.jupyter.panel.colours import Colours
from nbcluster.jupyter.panel.markup import Content, Html, badge, dotted, join, percent, sentences, tag
from nbcluster.protocol.amounts import plural, show_duration
from nbcluster.protocol.states import Status
from nbcluster.protocol.views import Progress, Resident, Snapshot, WorkView


def _not_done(progress: Progress) -> dict[Status, int]:
    """The counts that are not zero. The first gives the row its state."""
    by_state = {
        Status.RUNNING: progress.running,
        Status.WAITING: progress.waiting,
        Status.FAILED: progress.failed,
        Status.CANCELLED: progress.cancelled,
    }
    return {state: count for state, count in by_state.items() if count}


def state_of(progress: Progress) -> Status:
    return next(iter(_not_done(progress)), Status.DONE)


def counts(progress: Progress) -> list[str]:
    rest = (f"{count:,} {state}" for state, count in _not_done(progress).items())
    return [f"{progress.done:,} of {progress.total:,} done", *rest]


def has_rows(snapshot: Snapshot) -> bool:
    return bool(snapshot.work or snapshot.residents or snapshot.ended)


def standing(resident: Resident) -> str:
    return dotted(
        resident.place,
        "" if resident.seconds is None else f"lived for {show_duration(resident.seconds)}",
        resident.request * (resident.kind == "group" or not resident.place),
        f"{plural(resident.queued, 'cell' if resident.kind == 'workspace' else 'call')} to finish"
        * bool(resident.queued),
        plural(resident.restarts, "restart") * bool(resident.restarts),
    )


def work(view: WorkView, colours: Colours) -> Html:
    progress = view.progress
    detail: Content
    again = f"{view.recomputed:,} run again for lost values" * bool(view.recomputed)
    if progress.total > 1:
        parts = (
            tag(f"i.{part}", style=f"width:{percent(count, progress.total)}")
            for part, count in (
                ("finished", progress.done),
                ("broken", progress.failed),
                ("dropped", progress.cancelled),
                ("begun", progress.running),
            )
            if count
        )
        detail = (
            tag(".progress", parts),
            tag("span", dotted(*counts(progress), again), title=dotted(*counts(progress), again, view.place)),
        )
    else:
        seconds = view.seconds
        took = "" if seconds is None else show_duration(int(seconds) if progress.running else seconds)
        detail = tag("span", dotted(view.place, took, again))
    return _row(view, state_of(progress), detail, colours)


def resident(view: Resident, colours: Colours) -> Html:
    return _row(view, view.state, tag("span", standing(view), title=view.request), colours)


def _row(view: WorkView | Resident, state: Status, detail: Content, colours: Colours) -> Html:
    theirs = isinstance(view, Resident) and not view.mine
    about = dotted(view.kind, "not yours" if theirs else view.origin * (view.origin != view.name))
    name = tag(".name", tag("i.swatch"), tag("b", view.name, title=view.name), tag("span.dim", about))
    cells = name, badge(state), tag(".detail", detail), _why(view, state)
    return tag(f".entry.{colours.of(view.name, view.kind)}", cells)


def _why(view: WorkView | Resident, state: Status) -> Html | None:
    """Without the name that the row has already. A queue that is moving gets only a line."""
    if view.why is None:
        return None
    text = whole = session.frontend.tell(view.why)
    moving = state is Status.RUNNING
    if view.why.subject_length:
        text = ("The next" if moving else "It") + whole[view.why.subject_length :]
    return tag(".why.brief" if moving and not view.why.stalled else ".why", sentences(text), title=whole)


def footnote(snapshot: Snapshot) -> Html:
    if not has_rows(snapshot):
        advice = "Nothing has run yet. Put `%%remote` above a cell, or call `.remote()` on a function."
        return tag(".empty", sentences(advice))
    notes = []
    if count := snapshot.more.get("work"):
        notes.append(f"Not shown: {plural(count, 'more row')} of work. `%cluster tasks` counts it all.")
    if count := snapshot.more.get("residents"):
        notes.append(f"`%cluster actors` and `%cluster groups` list {count:,} more.")
    return join(tag(".note", sentences(" ".join(notes))) if notes else None)
