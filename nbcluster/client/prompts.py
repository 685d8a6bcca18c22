"""Questions from remote code, put to the user whenever this process's main thread waits for the cluster."""

import builtins
import contextlib
import pickle
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

import msgspec

from nbcluster.client.frontend import Frontend
from nbcluster.errors import ClusterLostError
from nbcluster.protocol import messages as m
from nbcluster.protocol import steering
from nbcluster.transport.replies import Replies

_FOLLOW_UP = 0.3
"""Seconds to wait for a worker's next question, so that a debugger is quick, and two do not take turns."""
_REMIND_AFTER = 2.0
_CHECK_EVERY = 0.5
_PATIENCE = 5.0


class _Open(NamedTuple):
    question: steering.Question
    tag: str


class Prompts:
    def __init__(self, client_id: str, replies: Replies, frontend: Callable[[], Frontend]) -> None:
        self._client_id, self._replies, self._frontend = client_id, replies, frontend
        self._open: list[_Open] = []
        self._arrived = threading.Condition()
        self._is_answering = False

    def offer(self, output: m.Output) -> None:
        """On the connection's thread."""
        asked = _Open(msgspec.json.decode(output.text, type=steering.Question), output.tag)
        if refusal := self._frontend().refusal(asked.tag, is_secret=asked.question.kind == "secret"):
            return self._reply(asked, steering.Reply(asked.question.number, error=pickle.dumps(refusal)))
        with self._arrived:
            self._open.append(asked)
            self._arrived.notify_all()
        if not self._is_answering:
            reminder = threading.Timer(_REMIND_AFTER, self._remind, [asked])
            reminder.name, reminder.daemon = "nbcluster-prompt", True
            reminder.start()

    def _remind(self, asked: _Open) -> None:
        question = asked.question
        if asked in self._open and not self._is_answering and self._is_current(asked):
            what = (
                "is at a breakpoint" if question.kind == "attention" else f"asks {question.prompt.strip()!r}"
            )
            text = f"nbcluster: {question.asker} {what}. Wait for its result to get its prompt.\n"
            self._frontend().output(m.Output(asked.tag, "stderr", text))

    def answer(self, worker: str = "", patience: float = 0.0) -> None:
        """Prompt for every open question, or for this worker's. After an interrupt, one stays open."""
        if not (self._open or patience) or self._is_answering:
            return
        if threading.current_thread() is not threading.main_thread() or not self._frontend().can_prompt:
            return
        self._is_answering = True
        try:
            asked = self._next(worker, patience)
            while asked:
                if self._is_current(asked):
                    self._reply(asked, self._prompt(asked))
                self._open.remove(asked)
                asked = self._next(asked.question.worker, _FOLLOW_UP) or self._next(worker, 0)
        finally:
            self._is_answering = False

    def _next(self, worker: str, patience: float) -> _Open | None:
        with self._arrived:
            return self._arrived.wait_for(
                lambda: next((it for it in self._open if worker in ("", it.question.worker)), None), patience
            )

    def _is_current(self, asked: _Open) -> bool:
        """Its work may have been cancelled or lost since."""
        with contextlib.suppress(LookupError, ClusterLostError):
            try:
                query = steering.IsAsking(asked.question.number)
                return self._replies.ask_peer(asked.question.worker, query)(_PATIENCE)
            except TimeoutError:
                return True
        return False

    @contextlib.contextmanager
    def _watched(self, asked: _Open) -> Iterator[None]:
        """A prompt cannot be taken back: JupyterLab runs no cell until its box has been answered."""
        has_ended = threading.Event()

        def watch() -> None:
            while not has_ended.wait(_CHECK_EVERY):
                if not self._is_current(asked) and not has_ended.is_set():
                    text = f"{asked.question.asker} no longer waits for an answer. Press Enter to go on."
                    return self._frontend().notice(text)

        threading.Thread(target=watch, name="nbcluster-prompt", daemon=True).start()
        try:
            yield
        finally:
            has_ended.set()

    def _prompt(self, asked: _Open) -> steering.Reply:
        import getpass

        question, frontend = asked.question, self._frontend()
        if question.kind == "attention":
            return steering.Reply(question.number, console=frontend.console(self._client_id, asked.tag))
        ask = getpass.getpass if question.kind == "secret" else builtins.input
        frontend.flush()
        try:
            with self._watched(asked), frontend.prompting(asked.tag, question.asker) as label:
                return steering.Reply(question.number, ask(label + question.prompt))
        except Exception as error:
            return steering.Reply(question.number, error=pickle.dumps(error))

    def _reply(self, asked: _Open, reply: steering.Reply) -> None:
        self._replies.ask_peer(asked.question.worker, reply)
