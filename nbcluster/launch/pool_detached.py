"""A pool's machines that have detached workspaces. It never gives those back, and finds them again."""

from dataclasses import dataclass
from typing import BinaryIO

from nbcluster.launch import left_running
from nbcluster.launch.left_running import Machine
from nbcluster.launch.pool_options import PoolPlan
from nbcluster.protocol import messages as m
from nbcluster.protocol.views import Demand, DetachedWork
from nbcluster.transport.sockets import PYTHON

SPEAKS = (m.WIRE_VERSION, PYTHON)


@dataclass
class _Claimed:
    machine: Machine
    claim: BinaryIO | None
    job: str = ""
    """Empty while it waits for the pool to invite it."""
    has_joined: bool = False
    is_released: bool = False
    """The head has told its node to drain, so it is not to be looked for."""


class DetachedMachines:
    def __init__(self, plan: PoolPlan) -> None:
        self._plan = plan
        self._claimed: dict[str, _Claimed] = {}
        """By mailbox."""

    def claim_earlier(self) -> None:
        """Those that earlier kernels left running, and that this pool is for."""
        plan = self._plan
        for machine in left_running.listing() if plan.engine.mailboxes else ():
            is_ours = machine.kind == plan.kind and plan.engine.is_for(machine.ticket)
            if (is_ours or machine.mailbox == plan.resumes) and machine.speaks == SPEAKS:
                if claim := left_running.claim(machine):
                    self._claimed[machine.mailbox] = _Claimed(machine, claim)

    @property
    def uninvited(self) -> list[Machine]:
        return [each.machine for each in self._claimed.values() if not each.job]

    def invited(self, machine: Machine, job: str) -> None:
        self._claimed[machine.mailbox].job = job

    def are_in(self, job: str) -> bool:
        return any(each.job == job and not each.is_released for each in self._claimed.values())

    def released(self, job: str, node: str) -> None:
        for each in self._claimed.values():
            each.is_released |= (each.job, each.machine.node) == (job, node)

    def joined(self, spec: m.NodeSpec) -> None:
        """Another node in an invited one's place means that it had ended."""
        for each in list(self._claimed.values()):
            if each.job == spec.job and not each.has_joined and each.machine.mailbox != spec.mailbox:
                self._drop(each)

    def follow(self, demand: Demand) -> None:
        for work in demand.detached:
            known = self._claimed.get(work.mailbox)
            if work.workspaces:
                machine = self._describe(work, known.machine if known else None)
                if known is None:
                    known = self._claimed[work.mailbox] = _Claimed(
                        machine, left_running.claim(machine), work.job
                    )
                if machine != known.machine or not known.has_joined:
                    left_running.save(machine)
                known.machine, known.has_joined = machine, True
            elif known:
                self._drop(known)

    def _describe(self, work: DetachedWork, before: Machine | None) -> Machine:
        plan = self._plan
        ticket, options = plan.engine.ticket(work.job)
        return Machine(
            kind=plan.kind,
            options=plan.options | options,
            ticket=ticket,
            pool=plan.name,
            node=work.node,
            mailbox=work.mailbox,
            workspaces=work.workspaces,
            folder=work.folder,
            idle=before.idle if before else plan.engine.node.detached_idle,
            speaks=SPEAKS,
        )

    def job_ended(self, job: str, is_for_good: bool) -> None:
        """Unless it is for good, its machines are invited again."""
        for each in [each for each in self._claimed.values() if each.job == job]:
            each.job, each.has_joined = "", False
            if is_for_good or each.is_released:
                self._drop(each)

    def _drop(self, claimed: _Claimed) -> None:
        del self._claimed[claimed.machine.mailbox]
        left_running.remove(claimed.machine)
        if claimed.claim:
            claimed.claim.close()
