"""`input` and `getpass` in a worker: the question goes to the notebook, and the work waits for the reply."""

import itertools
import os
import pickle
import queue
import sys
from typing import Any, Literal

import msgspec

from nbcluster.protocol import messages as m
from nbcluster.protocol import steering
from nbcluster.worker.channel import WorkerClient
from nbcluster.worker.streams import OutputPipe


class Asking:
    def __init__(self, client: WorkerClient, output_pipe: OutputPipe) -> None:
        self._client, self._output_pipe = client, output_pipe
        self._numbers = itertools.count()
        self._open: dict[int, queue.SimpleQueue[steering.Reply]] = {}
        client.steering[steering.IsAsking] = lambda query: query.number in self._open
        client.steering[steering.Reply] = self._take_reply

    def input(self, prompt: object = "", /) -> str:
        return self.ask("text", str(prompt)).text

    def getpass(self, prompt: str = "", stream: Any = None, **_: Any) -> str:
        return self.ask("secret", str(prompt)).text

    def ask(self, kind: Literal["text", "secret", "attention"], prompt: str = "") -> steering.Reply:
        client, number = self._client, next(self._numbers)
        if os.getpid() != client.pid:
            raise EOFError("EOF when reading a line")  # As in a child of any other program.
        task_spec, _ = client.work.current()
        question = steering.Question(client.id, number, task_spec.name, kind, prompt)
        holds_up_work = not client.work.is_post_mortem.get()
        replies = self._open[number] = queue.SimpleQueue()
        try:
            sys.stdout.flush()
            self._output_pipe.publish(steering.QUESTION, msgspec.to_builtins(question), at_once=True)
            if holds_up_work:
                client.send(m.Activity("an answer to its prompt"))
            while True:
                try:
                    reply = replies.get(timeout=0.5)  # A debugger's thread is stopped only between two waits.
                    break
                except queue.Empty:
                    continue
        finally:
            del self._open[number]
            if holds_up_work:
                client.send(m.Activity(""))
        if reply.error:
            raise pickle.loads(reply.error)
        return reply

    def _take_reply(self, reply: steering.Reply) -> None:
        if replies := self._open.get(reply.number):
            replies.put(reply)
