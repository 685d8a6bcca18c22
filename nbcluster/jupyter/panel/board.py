"""The panel's widgets. A kernel has one set, however many cells show it, so a re-run adds nothing."""

import threading
import time
from typing import Any

import ipywidgets

from nbcluster.client import curves
from nbcluster.client.client import Client
from nbcluster.errors import ClusterLostError
from nbcluster.jupyter.kernel import link
from nbcluster.jupyter.panel import (
    charts,
    header,
    nodes,
    processes,
    reading,
    text,
    ticker,
    timeline,
    work,
)
from nbcluster.jupyter.panel.buttons import Buttons, key_of
from nbcluster.jupyter.panel.colours import Colours
from nbcluster.jupyter.panel.failures import traceback
from nbcluster.jupyter.panel.markup import join, style, tag
from nbcluster.jupyter.panel.pulse import Pulse
from nbcluster.jupyter.panel.rows import Row, Rows
from nbcluster.jupyter.panel.saved_text import SavedText
from nbcluster.jupyter.panel.stack_box import StackBox
from nbcluster.jupyter.panel.widgets import WidgetFactory, set_class, view_of
from nbcluster.protocol import messages as m
from nbcluster.protocol.views import Snapshot

_TABS = ("Timeline", "Processes", "Logs")
_FEW_NODES = 4
_UNSEEN_LOG = 10.0
"""Seconds between reads of a log whose tab seems shut. Another page may have it open."""
_IN_ITS_PLACE = "(The live panel is here while the notebook's kernel runs.)"


class Board:
    def __init__(self) -> None:
        factory = self._factory = WidgetFactory(self._click)
        self._lock = threading.Lock()
        self._link, self._stacks = link.current(), StackBox()
        self._colours, self._buttons = Colours(), Buttons(self._stacks.look_at)
        self._client: Client | None = None
        self._log_due = 0.0

        self._title, self._figures, self._heading = factory.html(), factory.html(), factory.html("grow")
        self._filter = factory.make(ipywidgets.Text, "filter hidden", placeholder="Filter by name")
        self._overview, self._footnote = factory.html(), factory.html()
        self._nodes = Rows(factory, "nodes")
        self._work = Rows(factory, "work")
        self._stack, self._curves = factory.html(), factory.html()
        self._curves_version = 0
        self._timeline, self._processes, self._log = (
            factory.html("timeline"),
            factory.html("processes"),
            factory.html("log"),
        )
        self._log_node = factory.make(ipywidgets.Dropdown, tooltip="The node whose log is shown")
        pages = self._timeline, self._processes, factory.box("column", self._log_node, self._log)
        self._tabs = factory.make(ipywidgets.Tab, "tabs", children=pages)
        for number, title in enumerate(_TABS):
            self._tabs.set_title(number, title)
        self._body = factory.box(
            "column hidden",
            self._figures,
            factory.box("across", self._heading, self._filter),
            self._overview,
            self._nodes.box,
            factory.html(value=tag(".heading", tag("b", "Work"))),
            self._work.box,
            self._footnote,
            self._stack,
            self._curves,
            self._tabs,
        )
        styles = factory.html("hidden")
        self.root = factory.box("root panel column", styles, self._title, self._body)
        self._saved, self._text = SavedText(self.root.model_id, has_plain_form=True), ""
        styles.value = join([style("theme", "panel", "charts"), self._saved.hiding_style()])
        self._pulse = Pulse(self.root)
        self._link.on_cell.append(self._pulse.begin)
        self._link.on_ending.append(self._pulse.end)

    @property
    def is_open(self) -> bool:
        return self._factory.intact and self.root.comm is not None

    def refresh(self) -> bool:
        """A widget sends only a value that differs from the last, so an unchanged cluster sends nothing."""
        with self._lock:
            if self.is_open:
                try:
                    self._factory.serve()
                    self._draw(reading.read(self._filter.value))
                except Exception as error:
                    self._draw(reading.Reading("failed", f"The panel could not be drawn: {error!r}"))
            return self.is_open

    def show(self) -> dict[str, Any]:
        """The data of the output that shows it."""
        with self._lock:
            has_saved_text = self._saved.show(self._text)
        return view_of(self.root) | {"text/plain": _IN_ITS_PLACE if has_saved_text else self._text}

    def _click(self, button: Any, made_at: float) -> None:
        if meaning := self._work.meaning(button, made_at):
            self._buttons.click(*meaning, made_at)

    def _draw(self, now: reading.Reading) -> None:
        if self._link.is_ending:
            return  # Its cluster stops next, which must not replace the last state.
        if now.snapshot and now.client:
            self._client = now.client
            self._draw_snapshot(now.client, now.snapshot)
        # What a cluster last said stays in sight, faded, for as long as it is this notebook's cluster.
        set_class(self._body, "hidden", now.client is None or now.client is not self._client)
        set_class(self._body, "stale", now.snapshot is None)
        self._title.value = header.title(now, self._buttons.notice)
        self._pulse.beat(self._link.is_busy or bool(now.snapshot and now.snapshot.progress.running))
        self._text = text.describe(now)
        if now.snapshot or now.state in ("stopped", "disconnected"):
            self._saved.update(self._text)

    def _draw_snapshot(self, client: Client, snapshot: Snapshot) -> None:
        colours, buttons = self._colours, self._buttons
        colours.update(snapshot)
        buttons.update(client, snapshot)
        self._figures.value = header.figures(snapshot)
        self._heading.value = nodes.heading(snapshot)
        set_class(self._filter, "hidden", snapshot.node_count <= _FEW_NODES and not self._filter.value)
        self._overview.value = nodes.overview(snapshot, self._filter.value)
        self._nodes.show([Row(view.info.name, nodes.node(view, colours)) for view in snapshot.nodes])

        unfinished: list[Row] = []
        finished: list[Row] = []
        for view in snapshot.work:
            key = key_of(client, view)
            row = Row(key, work.work(view, colours), buttons.looks(key), traceback(view.failure))
            (unfinished if row.buttons else finished).append(row)
        for resident in snapshot.residents:
            key = key_of(client, resident)
            unfinished.append(Row(key, work.resident(resident, colours), buttons.looks(key)))
        ended = [Row(key_of(client, each), work.resident(each, colours)) for each in snapshot.ended]
        self._work.show(unfinished + ended + finished)
        self._stack.value = self._stacks.html
        self._footnote.value = work.footnote(snapshot)
        if self._curves_version != curves.runs.version:
            self._curves_version = curves.runs.version
            heading = tag(".heading", tag("b", "Curves"))
            self._curves.value = join([heading, charts.charts(curves.runs.oldest_first())])

        self._timeline.value = timeline.timeline(snapshot, colours)
        self._processes.value = processes.table(snapshot)
        living_first = sorted(snapshot.nodes, key=lambda view: not view.info.alive)
        self._draw_log(client, tuple(view.info.name for view in living_first))

    def _draw_log(self, client: Client, names: tuple[str, ...]) -> None:
        choice = self._log_node
        if names != choice.options:
            chosen = choice.value
            choice.options = names
            choice.value = chosen if chosen in names else next(iter(names), None)
            self._log_due = 0.0
        set_class(choice, "hidden", len(names) < 2)
        if self._tabs.selected_index != _TABS.index("Logs") and time.monotonic() < self._log_due:
            return
        self._log_due = time.monotonic() + _UNSEEN_LOG
        try:
            self._log.value = processes.log(client.ask(m.ReadLog(choice.value), 1.0) if names else "")
        except (TimeoutError, LookupError, ClusterLostError):
            self._log.value = tag(".empty", f"Node {choice.value} does not answer.")

    def close(self) -> None:
        with self._lock:
            self._link.on_cell.remove(self._pulse.begin)
            self._link.on_ending.remove(self._pulse.end)
            self._saved.update("")
            self._factory.close()


_board: Board | None = None


def show() -> dict[str, Any]:
    global _board
    if _board is None or not _board.is_open:
        close()
        _board = Board()
    _board.refresh()
    ticker.add(_board.refresh)
    return _board.show()


def close() -> None:
    global _board
    if _board:
        _board.close()
        _board = None
        ticker.wake()
