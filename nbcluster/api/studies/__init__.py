"""`nbc.optimize`: an Optuna study's trials as tasks.

The study, with its storage, sampler and pruner, stays where it is, and Optuna's own loop drives it. A trial
in a worker passes each question on to the real one. So any sampler and storage will do, and stays the user's.
"""

from collections.abc import Callable
from typing import Any

from nbcluster.api import each_node, session
from nbcluster.api.functions import for_futures, without
from nbcluster.protocol.amounts import a_kind, parse_count, parse_duration

_OPTUNAS_OWN = ("catch", "callbacks", "gc_after_trial", "show_progress_bar")


def optimize(
    study: Any,
    objective: Callable[[Any], Any],
    n_trials: int | None = None,
    timeout: float | str | None = None,
    n_jobs: int = -1,
    **options: Any,
) -> None:
    """`study.optimize`, with each trial as a task. Pruning works, and the trials end up in `study`.

        nbc.optimize(study, objective, n_trials=100, gpus=1)

    It runs as many trials at once as the cluster has room for, or `n_jobs`. Other keywords are those of
    `study.optimize`, and a task's options. What a trial reports is drawn as a curve.
    """
    try:
        import optuna
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("nbc.optimize needs Optuna: pip install 'nbcluster[optuna]'") from error
    from nbcluster.api.studies.search import Search

    if not isinstance(study, optuna.Study):
        raise TypeError(f"optimize takes a study and then its objective, not {a_kind(study)} first.")
    if not callable(objective):
        raise TypeError(f"optimize takes a function of a trial as its objective, not {a_kind(objective)}.")
    client, remote = session.client(), for_futures(objective, without(options, *_OPTUNAS_OWN))
    Search(client, study, remote).run(
        n_trials=None if n_trials is None else parse_count("n_trials", n_trials),
        timeout=None if timeout is None else parse_duration("timeout", timeout),
        n_jobs=each_node.capacity(client, remote._request)
        if n_jobs == -1
        else parse_count("n_jobs", n_jobs, 1),
        **{name: options[name] for name in _OPTUNAS_OWN if name in options},
    )
