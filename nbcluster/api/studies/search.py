"""The caller's side: Optuna's loop, whose objective submits a task and answers that task's questions."""

import queue
import threading
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

import optuna

from nbcluster.api.functions import RemoteFunction
from nbcluster.api.studies import trials
from nbcluster.client import services
from nbcluster.client.client import Client
from nbcluster.client.refs import Ref, cancel_all, value_of, when_settled

_PATIENCE = 5.0


class Search:
    def __init__(self, client: Client, study: Any, objective: RemoteFunction[Any]) -> None:
        self._client, self._study = client, study
        options = {**objective._options, "name": objective._name}
        self._submit, _ = RemoteFunction(partial(trials.run, objective._function), options)._submitter(
            client, {}
        )
        self._lock = threading.Lock()
        self._running: set[Ref[Any]] = set()
        self._is_interrupted = False

    def run(self, **options: Any) -> None:
        """Optuna's loop has a thread, as an interrupt would leave it waiting for the running trials."""
        ended: Future[None] = Future()
        thread = threading.Thread(
            target=self._optimize, args=(ended, options), name="nbcluster-study", daemon=True
        )
        thread.start()
        try:
            while not ended.done():
                if refs := [ref for ref in self._running.copy() if value_of(ref) is None]:
                    self._client.wait(refs, 1, _PATIENCE)
                else:
                    wait([ended], 0.02)
        except BaseException:
            with self._lock:
                self._is_interrupted = True
                cancel_all(self._client, list(self._running))
            ended.exception()
            raise
        ended.result()

    def _optimize(self, ended: Future[None], options: dict[str, Any]) -> None:
        try:
            ended.set_result(self._study.optimize(self._objective, **options))
        except BaseException as error:
            ended.set_exception(error)

    def _objective(self, trial: Any) -> Any:
        """It answers on the trial's own thread, where Optuna keeps that trial's caches and allows `stop`."""
        questions: queue.SimpleQueue[tuple[Future[Any], Any] | None] = queue.SimpleQueue()

        def ask(*question: Any) -> Any:
            answer: Future[Any] = Future()
            questions.put((answer, question))
            return answer.result()

        with services.offering(self._client.id, ask) as service:
            with self._lock:
                if self._is_interrupted:
                    raise KeyboardInterrupt
                ref = self._submit((service, trials.describe(trial)))
                self._running.add(ref)
            when_settled(ref, partial(questions.put, None))
            for answer, question in iter(questions.get, None):
                try:
                    answer.set_result(trials.answer(trial, *question))
                except Exception as error:
                    answer.set_exception(error)
        self._running.discard(ref)
        if self._is_interrupted and (value := value_of(ref)) and value.error:
            raise KeyboardInterrupt
        result = ref.result()
        if isinstance(result, optuna.TrialPruned):
            raise result
        return result
