"""Rounds of work under faults. After each the cluster is repaired, and must give everything back."""

import itertools
import queue
import random
import time
from collections import Counter, deque

import psutil

from chaos import cells, leaks, notebook
from chaos.faults import Faults
from chaos.notebook.ledger import LOSSES, PATIENCE
from chaos.runs import Runs
from chaos.victim import NODES, Victim
from tests.support.waiting import until

FAULTS_A_ROUND = 100
MEAN_GAP = 0.25
"""Seconds between two faults."""
STALLED_AFTER, STALLED_GAP = 3, 0.7
"""Faults slow down once a cell has run this long, so that one long freeze does not use up a round's."""
SETTLING = 40
"""Seconds after which whatever has not been given back counts as a leak."""
_EXCUSES = (*(error.__name__ for error in LOSSES), "UnschedulableError", "KeyboardInterrupt")


class Storm:
    def __init__(self, lab, seed, has_namespaces):
        # Apart, so that each sequence is the same for a seed however the two interleave.
        self._work_dice, self._fault_dice = random.Random(f"work {seed}"), random.Random(f"faults {seed}")
        self._numbers = itertools.count(1)
        self._runs = Runs(lab.folder / "runs")
        lab.env["CHAOS_RUNS"] = str(self._runs.path)
        self.victim = Victim(lab, has_namespaces)
        self._faults = Faults(self.victim)
        self._weights = {**self._faults.weights, self.interrupt_the_kernel: 20}
        self.injected, self._cells = Counter(), Counter()
        self._refs, self._items = {}, {}
        self.events = deque(maxlen=2000)
        self._left = self._due = self._cell_began = 0
        self._may_interrupt = False
        self.kernel = lab.notebook(self.victim.hosts["notebook"])
        self.kernel.run(f"os.chdir({str(lab.here.folder)!r})\nnbc.connect('lab')")
        for code in notebook.as_cells():
            self.kernel.run(code)
        self._wait_for_every_node()
        self._descriptors = {name: process.num_fds() for name, process in self._processes().items()}

    def _processes(self):
        return {"the kernel": psutil.Process(self.kernel.pid), "the head": self.victim.head} | {
            f"node {place}": node for place, node in self.victim.nodes.items()
        }

    def _note(self, event):
        self.events.append(f"{time.strftime('%T')} {event}")

    def interrupt_the_kernel(self, dice):
        if self._may_interrupt:
            self.kernel.interrupt()
        return self._may_interrupt

    def _blow(self):
        """Called whenever the notebook is waited for."""
        self._faults.repair()
        if self._left and (now := time.monotonic()) >= self._due:
            dice = random.Random(self._fault_dice.random())
            (fault,) = dice.choices(list(self._weights), self._weights.values())
            if fault(dice):
                self.injected[name := fault.__name__.replace("_", " ")] += 1
                self._note(f"FAULT {name}")
                self._left -= 1
                is_stalled = now > self._cell_began + STALLED_AFTER
                self._due = now + dice.expovariate(1 / (STALLED_GAP if is_stalled else MEAN_GAP))

    def _is_excused(self, error):
        excuses = (*_EXCUSES, *["ClusterLostError"] * self._faults.notebook_was_given_up)
        return bool(error) and (error.startswith(excuses) or "cannot store this value" in error)

    def tell(self, story):
        """Run cells until one fails, which it may only for a reason that a fault explains."""
        told = []
        for code in story:
            self._note(repr(code))
            told.append(cell := self.kernel.start(code))
            self._cell_began = calm_since = time.monotonic()
            while not self._within(0.02, lambda: told[-1].finished):
                if self._left or not self._faults.are_over:
                    calm_since = time.monotonic()
                hangs = time.monotonic() > calm_since + PATIENCE
                assert not hangs, f"This cell hangs:\n{code}\n{cell.status_lines[-1:]}\n{cell.stderr}"
                self._blow()
            error = cell.error or self._error_in_reply(cell)
            if cell.stderr:
                self._note(f"  {cell.stderr!r:.1000}")
            if code.startswith("%%remote"):
                self._cells[error.partition(":")[0] if error else "right"] += 1
            if error:
                self._note(f"  {error!r:.300}")
                # A background cell fails after it has ended, and so explains the failure of a later one.
                excused = self._is_excused(error) or self._within(
                    5, lambda: any(self._is_excused(it.error) for it in told)
                )
                assert excused, f"This cell failed:\n{code}\n{cell.traceback or error}\n{told[0].stderr}"
                return

    def _within(self, seconds, condition):
        deadline = time.monotonic() + seconds
        self.kernel.until(lambda: condition() or time.monotonic() > deadline)
        return condition()

    def _error_in_reply(self, cell):
        """An interrupt in the kernel's own code drops the cell, its traceback or a part of its reply."""
        try:
            while self.kernel.cell_of(reply := self.kernel.client.get_shell_msg(timeout=2)) is not cell:
                pass
        except (queue.Empty, ValueError):
            return "KeyboardInterrupt"
        return reply["content"].get("ename")

    def round(self, faults):
        dice, self._left = self._work_dice, faults
        while self._left:
            # An interrupt would hide a hang, so some stories are left to end by themselves.
            self._may_interrupt = dice.random() < 0.8
            is_remote = dice.random() < 0.4
            story = dice.choice(cells.STORIES)(next(self._numbers))
            self.tell(story if is_remote else [f"act({dice.randrange(10**6)})"])
        self.tell(["pass"])  # The last interrupt may be still to land.
        self._note("repair")
        self._wait_for_every_node()
        self._note("audit")
        self.audit()
        self._faults.notebook_was_given_up = False

    def _wait_for_every_node(self):
        def are_over():
            self._faults.repair()
            return self._faults.are_over

        until(are_over, PATIENCE)
        if self._faults.notebook_was_given_up:
            until(lambda: not self.kernel.attempt("nbc.nodes()").error, PATIENCE)
        ours = "sorted(n.pid for n in nbc.nodes() if n.alive)"
        until(lambda: are_over() and self.kernel.get(ours) == self._node_pids(), PATIENCE)

    def _node_pids(self):
        return sorted(self.victim.nodes[place].pid for place in NODES)

    def audit(self):
        self.kernel.run(f"audit({self._faults.notebook_was_given_up})", timeout=2 * PATIENCE)
        self._refs, self._items = self.kernel.get("[outcomes, streamed]")
        self.kernel.run(f"for name in {cells.VARIABLES}: globals().pop(name, None)")
        self.kernel.attempt("%cluster close desk --discard")
        self._note("claim")
        self.kernel.run("claim_everything()", timeout=2 * PATIENCE)
        self._until_empty(lambda: self.kernel.get("leftovers()"), "This work or reservation is left")
        self._until_empty(self._runs.too_many, "This work ran too often", may_settle=False)
        self._until_empty(self.victim.complaints, "A process of the cluster complained", may_settle=False)

    def _until_empty(self, look, complaint, may_settle=True):
        deadline = time.monotonic() + SETTLING * may_settle
        while found := look():
            assert time.monotonic() < deadline, "\n".join([f"{complaint}:", *map(str, found)])
            time.sleep(0.1)

    def finish(self):
        """In calm weather everything must work. Then the notebook leaves, and nothing of it may stay."""
        victim = self.victim
        self._note("calm")
        for story in cells.STORIES:
            for code in story(next(self._numbers)):
                self.kernel.run(code)
        self.kernel.run("for each in ACTS: each(random.Random(5))")
        self.audit()
        self.kernel.run("nbc.shutdown(discard=True)")
        self._until_empty(lambda: leaks.stored_values(victim), "These stored values are left")
        self._until_empty(lambda: leaks.orphans(victim, self.kernel.pid), "These processes are left")
        self._until_empty(lambda: leaks.shared_memory(victim), "These are left in /dev/shm")
        self._until_empty(lambda: leaks.descriptors(self._processes(), self._descriptors), "Descriptors leak")
        self._until_empty(lambda: leaks.head_tables(victim), "These are left in the head")
        self._until_empty(victim.complaints, "A process of the cluster complained", may_settle=False)

    def counts(self):
        return {
            "faults": self.injected,
            "Refs": self._refs,
            "streamed items": self._items,
            "remote cells": self._cells,
            "pieces of work that must run once, and did": self._runs.once,
            "further runs within retries": self._runs.repeated,
        }
