"""What can be done to the storm's cluster. Only processes that were started here get signals."""

import contextlib
import itertools
import os
import shutil
import signal
import time

import psutil

from chaos import links
from chaos.victim import GRACE, NODES
from nbcluster.transport.hub import NODE_SILENCE
from tests.support.waiting import is_running

_PAST_PATIENCE = NODE_SILENCE + 3
_PAST_GRACE = GRACE + 25
"""ZeroMQ takes up to 17 s to give a connection up, and only then does the grace begin."""
_RESPITE = 2
"""Seconds, beyond its length, from one outage of the head to the next. Together they could be too long."""


def _signal(process, number):
    with contextlib.suppress(psutil.NoSuchProcess):
        process.send_signal(number)


class Faults:
    """Each fault takes dice, and returns whether there was anything to do it to."""

    def __init__(self, victim):
        self._victim = victim
        self._repairs = []
        self._numbers = itertools.count()
        self._next_outage = self._head_killed_at = 0.0
        self.notebook_was_given_up = False
        self.weights = {
            self.kill_a_worker: 24,
            self.freeze_a_worker: 14,
            self.kill_a_node: 2,
            self.stop_a_node: 1.5,
            self.freeze_a_node: 10,
            self.freeze_a_node_and_kill_it: 1.5,
            self.freeze_a_node_until_it_is_dropped: 0.5,
            self.freeze_the_head: 4,
            self.kill_the_head: 8,
        }
        if victim.has_namespaces:
            self.weights |= {
                self.fill_the_spill_disk: 3,
                self.cut_a_node_off: 8,
                self.cut_a_node_off_until_it_is_dropped: 0.5,
                self.cut_two_nodes_apart: 4,
                self.reset_connections: 8,
                self.cut_the_notebook_off: 5,
                self.cut_the_notebook_off_for_long: 0.4,
                self.cut_the_notebook_off_until_it_is_dropped: 0.15,
            }

    def _later(self, seconds, repair):
        self._repairs.append((time.monotonic() + seconds, repair))
        return True

    def repair(self):
        """Undo the faults whose time is up."""
        now = time.monotonic()
        for entry in [entry for entry in self._repairs if entry[0] <= now]:
            self._repairs.remove(entry)
            entry[1]()
        self._victim.replace_ended_nodes()
        if self._head_killed_at and self._head_is_back():
            self._next_outage, self._head_killed_at = now + _RESPITE, 0.0

    def _head_is_back(self):
        return self._victim.head not in self._victim.ended and self._victim.head_listens

    @property
    def are_over(self):
        victim = self._victim
        nodes_serve = all(map(victim.is_in_service, victim.nodes.values()))
        return not self._repairs and nodes_serve and self._head_is_back()

    def _freeze(self, process, seconds, then=signal.SIGCONT):
        with contextlib.suppress(psutil.NoSuchProcess):
            if is_running(process) and process.status() != psutil.STATUS_STOPPED:
                _signal(process, signal.SIGSTOP)
                return self._later(seconds, lambda: _signal(process, then))
        return False

    def kill_a_worker(self, dice):
        if workers := self._victim.workers():
            _signal(dice.choice(workers), dice.choice([signal.SIGKILL, signal.SIGSEGV, signal.SIGTERM]))
        return bool(workers)

    def freeze_a_worker(self, dice):
        workers = self._victim.workers()
        return bool(workers) and self._freeze(dice.choice(workers), dice.choice([0.1, 0.2, 0.5, 1, 1, 7]))

    def _a_node(self, dice):
        return self._victim.nodes[dice.choice(NODES)]

    def _end_a_node(self, dice, number):
        node = self._a_node(dice)
        if not self._victim.is_in_service(node):
            return False
        self._victim.ended.add(node)
        _signal(node, number)
        return True

    def kill_a_node(self, dice):
        return self._end_a_node(dice, signal.SIGKILL)

    def stop_a_node(self, dice):
        return self._end_a_node(dice, signal.SIGTERM)

    def freeze_a_node(self, dice):
        return self._freeze(self._a_node(dice), 3 * dice.random() ** 2)

    def freeze_a_node_and_kill_it(self, dice):
        """Its workers go on meanwhile, and the head never hears what they did."""
        node = self._a_node(dice)
        if self._victim.is_in_service(node) and self._freeze(node, 2 * dice.random(), signal.SIGKILL):
            self._victim.ended.add(node)
            return True
        return False

    def freeze_a_node_until_it_is_dropped(self, dice):
        return self._freeze(self._a_node(dice), _PAST_PATIENCE)

    def fill_the_spill_disk(self, dice):
        ballast = self._victim.disk / f"ballast{next(self._numbers)}"
        if not (free := shutil.disk_usage(self._victim.disk).free):
            return False
        with ballast.open("wb") as file, contextlib.suppress(OSError):
            os.posix_fallocate(file.fileno(), 0, free)
        return self._later(0.5 + 2 * dice.random(), ballast.unlink)

    def _cut(self, dice, place, seconds):
        return self._later(seconds, dice.choice(links.WAYS)(self._victim.hosts[place]))

    def cut_a_node_off(self, dice):
        return self._cut(dice, dice.choice("bc"), 0.1 + 3 * dice.random() ** 2)

    def cut_a_node_off_until_it_is_dropped(self, dice):
        return self._cut(dice, dice.choice("bc"), _PAST_PATIENCE)

    def cut_two_nodes_apart(self, dice):
        return self._later(5 * dice.random(), links.separate(*map(self._victim.hosts.get, "bc")))

    def reset_connections(self, dice):
        host = self._victim.hosts[dice.choice(["notebook", "head", "b", "c"])]
        return self._later(0.05 + dice.random() / 5, links.reset(host))

    def _begin_outage(self, seconds):
        now = time.monotonic()
        if self._head_killed_at or now < self._next_outage:
            return False
        self._next_outage = now + seconds + min(seconds, 10) + _RESPITE
        return True

    def freeze_the_head(self, dice):
        seconds = 2 * dice.random() ** 2
        return self._begin_outage(seconds) and self._freeze(self._victim.head, seconds)

    def kill_the_head(self, dice):
        """Also one that is still starting, unless the cluster has been without a head for long."""
        victim, now = self._victim, time.monotonic()
        is_starting = now < self._head_killed_at + 2 and victim.head not in victim.ended
        if not (is_starting or self._begin_outage(0)):
            return False
        self._head_killed_at = self._head_killed_at or now
        victim.ended.add(victim.head)
        victim.head.kill()
        return self._later(dice.choices([0, 0.5, 4, _PAST_PATIENCE], [30, 10, 2, 1])[0], victim.restart_head)

    def cut_the_notebook_off(self, dice):
        seconds = 0.1 + 3 * dice.random() ** 2
        return self._begin_outage(seconds) and self._cut(dice, "notebook", seconds)

    def cut_the_notebook_off_for_long(self, dice):
        """For longer than a node may be silent, but within the grace, so nothing may be lost."""
        return self._begin_outage(_PAST_PATIENCE) and self._cut(dice, "notebook", _PAST_PATIENCE)

    def cut_the_notebook_off_until_it_is_dropped(self, dice):
        if not self._begin_outage(_PAST_GRACE):
            return False
        self.notebook_was_given_up = True
        return self._later(_PAST_GRACE, links.cut(self._victim.hosts["notebook"]))
