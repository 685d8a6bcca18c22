"""Rounds of work under faults. After each the cluster is repaired, and must give everything back."""

import queue
import random
import time
from collections import Counter
from pathlib import Path

from chaos import cells, work
from chaos.faults import NODES, Victim
from tests.support.waiting import is_running, until

FAULTS_A_ROUND = 25
MEAN_GAP = 0.4
"""Seconds between two faults."""
STALLED_GAP = 1.5
"""The least gap while no cell ends, so that one long freeze does not use up a round's faults."""
_EXCUSES = (*(error.__name__ for error in work.EXCUSES), "KeyboardInterrupt")


def _is_excused(error):
    return bool(error) and (error.startswith(_EXCUSES) or "cannot store this value" in error)


class Storm:
    def __init__(self, lab, seed, own_mounts):
        # Apart, so that each sequence is the same for a seed however the two interleave.
        self._work_dice, self._fault_dice = random.Random(f"work {seed}"), random.Random(f"faults {seed}")
        self.victim = Victim(lab, own_mounts)
        self.kernel = lab.notebook(connect="lab")
        self.kernel.run(Path(work.__file__).read_text())
        self.injected, self.cells = Counter(), Counter()
        self._faults = {**self.victim.faults, self.interrupt_the_kernel: 25}
        self._left = self._due = self._stalled_until = 0
        self._wait_for_every_node()

    def interrupt_the_kernel(self, dice):
        self.kernel.interrupt()
        return True

    def _blow(self):
        """Called whenever the notebook is waited for."""
        self.victim.repair()
        if self._left and time.monotonic() >= max(self._due, self._stalled_until):
            dice = random.Random(self._fault_dice.random())
            (fault,) = dice.choices(list(self._faults), self._faults.values())
            if fault(dice):
                self.injected[fault.__name__.replace("_", " ")] += 1
                self._left -= 1
                self._due = time.monotonic() + dice.expovariate(1 / MEAN_GAP)
                self._stalled_until = time.monotonic() + STALLED_GAP

    def _tell(self, story):
        """Run cells until one fails, which it may only for a reason that a fault explains."""
        told = []
        for code in story:
            told.append(cell := self.kernel.start(code))
            deadline = time.monotonic() + work.PATIENCE
            while not self._within(0.02, lambda: told[-1].finished):
                assert time.monotonic() < deadline, f"This cell hangs:\n{code}\n{cell.status_lines[-1:]}"
                self._blow()
            error, self._stalled_until = cell.error or self._lack_of_reply(), 0
            if code.startswith("%%remote"):
                self.cells[error.partition(":")[0] if error else "right"] += 1
            if error:
                # A background cell fails after it has ended, and so explains the failure of a later one.
                excused = _is_excused(error) or self._within(
                    5, lambda: any(_is_excused(it.error) for it in told)
                )
                assert excused, f"This cell failed:\n{code}\n{cell.traceback or error}\n{told[0].stderr}"
                return

    def _within(self, seconds, condition):
        deadline = time.monotonic() + seconds
        self.kernel.until(lambda: condition() or time.monotonic() > deadline)
        return condition()

    def _lack_of_reply(self):
        """An interrupt that lands in ipykernel's own code drops the cell, or tears its reply apart."""
        try:
            self.kernel.client.get_shell_msg(timeout=2)
        except (queue.Empty, ValueError):
            return "KeyboardInterrupt"

    def round(self, faults):
        dice, self._left = self._work_dice, faults
        while self._left:
            self._blow()
            number = dice.randrange(10**6)
            self._tell(dice.choice(cells.STORIES)(number) if dice.random() < 0.5 else [f"act({number})"])
        self._tell(["pass"])  # The last interrupt may be still to land.
        self._wait_for_every_node()
        self.kernel.run("audit()", timeout=2 * work.PATIENCE)
        self._check_that_all_came_back()

    def _wait_for_every_node(self):
        def whole():
            self.victim.repair()
            return self.victim.whole and self.kernel.get("sum(n.alive for n in nbc.nodes())") == len(NODES)

        until(whole, work.PATIENCE)

    def _check_that_all_came_back(self):
        self.kernel.run(f"for name in {cells.VARIABLES}: globals().pop(name, None)")
        self.kernel.attempt("%cluster close desk --discard")
        self.kernel.run("let_go(get_ipython())")
        self._until_empty(lambda: self.kernel.get("leftovers()"), "This work or reservation is left")
        self._until_empty(self.victim.tracebacks, "A process of the cluster logged a traceback", timeout=0)

    def _until_empty(self, look, complaint, timeout=40):
        deadline = time.monotonic() + timeout
        while found := look():
            assert time.monotonic() < deadline, "\n".join([f"{complaint}:", *map(str, found)])
            time.sleep(0.1)

    def finish(self):
        """In calm weather everything must work. Then the notebook leaves, and nothing of it may stay."""
        for story in cells.STORIES:
            for code in story(1):
                self.kernel.run(code)
        self.kernel.run("for each in ACTS: each(random.Random(5))")
        self._check_that_all_came_back()
        outcomes = self.kernel.get("outcomes")
        self.kernel.run("nbc.shutdown(discard=True)")
        self._until_empty(self.victim.stored, "These stored values are left")
        orphans = self.victim.started - set(self.victim.workers())
        self._until_empty(lambda: list(filter(is_running, orphans)), "These workers outlived their nodes")
        return outcomes
