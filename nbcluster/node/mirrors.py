"""A node's mirrors of notebooks' folders: which one serves whom, and the threads that keep them in step."""

import contextlib
import itertools
import logging
import os
import threading
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, BinaryIO

import xxhash

from nbcluster import caches, system
from nbcluster.errors import ClusterError, ClusterLostError
from nbcluster.files import contents, paths
from nbcluster.files.job import Abandoned, Job
from nbcluster.files.mirror import Mirror
from nbcluster.files.returning import EVERYTHING
from nbcluster.node import stacks
from nbcluster.node.worker_handle import WorkerHandle
from nbcluster.protocol import messages as m
from nbcluster.protocol import peers as p
from nbcluster.transport.replies import Replies

log = logging.getLogger("nbcluster")
SEND_BACK_EVERY = 10.0
_REPORT_EVERY = 0.5
CACHE_SIZE = 50 * 10**9
_NOTHING: dict[type, object] = {p.OpenMirror: "", p.Update: 0, p.Need: False, p.WhyMissing: ""}


@dataclass(eq=False)
class _Use:
    """A mirror, and who uses it. It is the mirror's `Users`."""

    claim: BinaryIO
    mirror: Mirror = field(init=False)
    origin: p.Origin
    """That of the latest client, who gets what no other waits for."""
    tag: str = ""
    workers: dict[str, WorkerHandle] = field(default_factory=dict)
    """It is replaced, never changed, so that any thread can read it."""
    sent_back_at: float = field(default_factory=time.monotonic)
    is_sending: bool = False

    def are_busy(self, except_for: str) -> bool:
        return any(worker.tasks for worker in self.workers.values() if worker.id != except_for)

    def open_files(self, except_for: str) -> set[str]:
        others = (worker for worker in self.workers.values() if worker.id != except_for)
        return set().union(*(system.files_being_written(pid) for it in others for pid in it.process_tree()))


@dataclass(eq=False)
class _Speaker:
    """It tells the head what a worker's job waits for."""

    job: Job
    say: Callable[[str], None]
    said: str = ""
    said_at: float = field(default_factory=time.monotonic)

    def tick(self, now: float) -> None:
        if (
            now > self.said_at + _REPORT_EVERY
            and self.job.waits_for != self.said
            and not self.job.is_abandoned
        ):
            self.said, self.said_at = self.job.waits_for, now
            self.say(self.said)


class Mirrors:
    """Its methods are for the node's loop, and never wait."""

    def __init__(self, node: str, replies: Replies, post: Callable[[Callable[[], None]], None]) -> None:
        """`post` has the loop make a call."""
        self.node, self._replies, self._post = node, replies, post
        self._by_folder: dict[tuple[str, str], _Use] = {}
        """By the identity of a client's machine, and the folder there."""
        self._by_client: dict[tuple[str, str], _Use | None] = {}
        """None if this node sees the client's folder."""
        self._opening = threading.Lock()
        self._gone: set[str] = set()
        self._jobs: set[Job] = set()
        self._speakers: set[_Speaker] = set()

    def answer(
        self,
        question: str,
        query: p.PeerQuery,
        reply: Callable[[m.Message], None],
        worker: WorkerHandle | None = None,
        say: Callable[[str], None] = lambda text: None,
    ) -> None:
        """`say` tells the head what the worker waits for."""
        if isinstance(query, p.GetStacks):
            return stacks.answer(question, query, reply, self._post)
        if isinstance(query, p.Abandon):
            self._abandon(worker.id if worker else "")
            return reply(m.Answer(question, m.encode(None)))
        if isinstance(query, p.ReadFiles):
            found = (use for use in list(self._by_folder.values()) if use.mirror.id == query.mirror)
            pieces = next((use.mirror.returner.read(query) for use in found), [None] * len(query.pieces))
            return reply(m.Answer(question, m.encode(pieces)))
        if not isinstance(query, p.OpenMirror | p.Update | p.Need | p.WhyMissing | p.SendBack | p.Collect):
            return reply(m.Answer(question, error="a node answers no such question"))
        use = self._by_client.get((query.origin.client, query.origin.root))
        if use and worker and worker.id not in use.workers:
            use.workers = {**use.workers, worker.id: worker}
        if use and isinstance(query, p.SendBack) and not query.has_open_files and use.mirror.is_at_rest:
            return reply(m.Answer(question, m.encode(None)))
        job = Job(self._replies, query.origin, getattr(query, "tag", ""), worker.id if worker else "")
        speaker = _Speaker(job, say)
        if isinstance(query, p.Collect | p.OpenMirror):
            self._gone.discard(query.origin.client)  # It may have been only out of reach.
        if use and query.origin.client in self._gone:  # A detached workspace has a new notebook.
            job.origin = use.origin
        elif use and isinstance(query, p.Update):
            use.origin, use.tag = job.origin, job.tag

        def work() -> None:
            try:
                answer = m.Answer(question, m.encode(self._serve(job, query, use)))
            except Exception as error:
                if not isinstance(error, ClusterError | LookupError | OSError | Abandoned):
                    log.exception("could not keep a mirror")
                answer = m.Answer(question, error=str(error) or repr(error))
            self._post(lambda: finish(answer))

        def finish(answer: m.Answer) -> None:
            self._speakers.remove(speaker)
            if speaker.said:
                say("")
            reply(answer)

        self._speakers.add(speaker)
        self._start(job, work)

    def _start(self, job: Job, work: Callable[[], None]) -> None:
        def run() -> None:
            try:
                work()
            finally:
                self._jobs.discard(job)

        self._jobs.add(job)
        threading.Thread(target=run, name="nbcluster-mirror", daemon=True).start()

    def _serve(self, job: Job, query: Any, use: _Use | None) -> object:
        try:
            if isinstance(query, p.OpenMirror):
                use = use or self._open(job)
                return use.mirror.contents.prefix if use else ""
            if isinstance(query, p.Collect):
                if use := use or self._adopt(job):
                    use.origin, use.tag = job.origin, job.tag
                    use.mirror.send_back(job, False, True, query.patterns)
                return None
            assert use
            if isinstance(query, p.Update):
                return use.mirror.update(job, query.patterns, query.submitted, query.listing)
            if isinstance(query, p.WhyMissing):
                return use.mirror.why_missing(job, query.paths)
            if isinstance(query, p.Need):
                use.mirror.need(job, query)
                return True
            use.mirror.send_back(job, True, query.has_open_files, cell=query.cell)
        except (LookupError, ClusterLostError) as error:
            if isinstance(error, LookupError) and str(error) != m.PEER_GONE:
                raise
        # Without its notebook, detached work goes on with what there is, and its files wait for the next.
        return _NOTHING.get(type(query))

    def _adopt(self, job: Job) -> _Use | None:
        """The mirror that an earlier notebook in the same folder used, if there is one."""
        use = self._by_folder.get((job.ask(p.Identify()), job.origin.root)) if self._by_folder else None
        if use:
            self._by_client[job.origin.client, job.origin.root] = use
        return use

    def _open(self, job: Job) -> _Use | None:
        origin = job.origin
        with self._opening:
            if (origin.client, origin.root) not in self._by_client:
                use = None if _sees_the_folder(job) else self._mirror_of(job.ask(p.Identify()), origin)
                self._by_client[origin.client, origin.root] = use
            return self._by_client[origin.client, origin.root]

    def _mirror_of(self, identity: str, origin: p.Origin) -> _Use:
        if (identity, origin.root) not in self._by_folder:
            cache = caches.folder("mirrors")
            name = xxhash.xxh3_64_hexdigest(m.encode((identity, origin.root, self.node)))
            # Another cluster may have a node of this name here, with a mirror of the same folder.
            places = (cache / f"{name}-{number}" for number in itertools.count())
            place, claim = next((it, claimed) for it in places if (claimed := caches.claim(it)))
            use = _Use(claim, origin)
            use.mirror = Mirror(place, origin.root, self.node, use)
            self._by_folder[identity, origin.root] = use
            arguments = (cache, CACHE_SIZE, contents.has_unreturned_files)
            threading.Thread(target=caches.trim, args=arguments, name="nbcluster-trim", daemon=True).start()
        return self._by_folder[identity, origin.root]

    def _abandon(self, worker: str) -> None:
        for job in list(self._jobs):
            job.is_abandoned |= bool(worker) and job.worker == worker

    def _send_back(self, use: _Use, has_worked: bool, patterns: tuple[str, ...] = ()) -> None:
        job = Job(self._replies, use.origin, use.tag)

        def work() -> None:
            try:
                with contextlib.suppress(LookupError, ClusterError, OSError):
                    use.mirror.send_back(job, has_worked, True, patterns)
            finally:
                use.sent_back_at, use.is_sending = time.monotonic(), False

        use.is_sending = True
        self._start(job, work)

    def tick(self, now: float) -> None:
        for speaker in self._speakers:
            speaker.tick(now)
        for use in list(self._by_folder.values()):
            if not use.are_busy(""):
                use.sent_back_at = now
            elif now > use.sent_back_at + SEND_BACK_EVERY and not use.is_sending:
                self._send_back(use, has_worked=True)

    def worker_ended(self, worker: WorkerHandle) -> None:
        had_work = bool(worker.tasks)
        self._abandon(worker.id)
        for use in list(self._by_folder.values()):
            if worker.id in use.workers:
                use.workers = {key: each for key, each in use.workers.items() if each is not worker}
                if had_work or not use.mirror.is_at_rest:
                    self._send_back(use, had_work)

    def client_left(self, client: str) -> None:
        if any(each == client for each, _ in list(self._by_client)):
            self._gone.add(client)

    def head_lost(self) -> None:
        self._gone.update(client for client, _ in list(self._by_client))

    def send_everything(self) -> None:
        """The node is about to end."""
        for use in list(self._by_folder.values()):
            if use.mirror.returner.large or not use.mirror.is_at_rest:
                self._send_back(use, False, (EVERYTHING,))

    @property
    def is_busy(self) -> bool:
        return bool(self._jobs)

    def close(self) -> None:
        for use in self._by_folder.values():
            use.mirror.contents.close()
            use.claim.close()


def _sees_the_folder(job: Job) -> bool:
    """A folder of the same name may be another, so the notebook leaves a mark in its own."""
    root, token = job.origin.root, uuid.uuid4().hex
    if not (os.path.isdir(root) and os.access(root, os.R_OK | os.X_OK)):
        return False
    if not job.ask(p.Probe(root, token, True)):
        return os.stat(root).st_ino == job.origin.inode[1]
    try:
        return os.path.exists(os.path.join(root, paths.probe_name(token)))
    finally:
        job.ask(p.Probe(root, token, False))
