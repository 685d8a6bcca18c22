"""`nbc.optimize`, against Optuna's own `study.optimize`."""

import os
import threading

import pytest

import nbcluster as nbc
from tests.support.needs import need
from tests.support.waiting import until

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("shared_cluster")]


@pytest.fixture
def optuna():
    need(modules=["optuna"])
    import optuna

    return optuna


def test_one_at_a_time_a_seeded_study_is_the_local_one_pruning_included(optuna):
    def objective(trial):
        x = trial.suggest_float("x", -5, 5) * trial.suggest_categorical("sign", [-1, 1])
        trial.set_user_attr("seen", (trial.number, len(trial.study.trials), trial.study.user_attrs["data"]))
        for step in range(3):
            trial.report(x * x + 1 / (step + 1), step)
            if trial.should_prune():
                raise optuna.TrialPruned
        return x * x

    def trials(optimize):
        study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0))
        study.set_user_attr("data", "iris")
        study.enqueue_trial({"x": 1.0})
        optimize(study, objective, n_trials=16, n_jobs=1)
        return [(it.state, it.value, it.params, it.intermediate_values, it.user_attrs) for it in study.trials]

    there = trials(nbc.optimize)
    assert there == trials(optuna.Study.optimize)
    assert {state.name for state, *_ in there} == {"COMPLETE", "PRUNED"}
    assert [row["value"] for row in nbc.metrics() if row["run"] == "trial 0"] == [2, 1.5, 1 + 1 / 3]


def test_trials_fill_the_cluster_and_a_grid_in_a_database_ends_by_itself(optuna, gate, tmp_path):
    def objective(trial):
        gate.arrive()
        gate.reached(2)
        trial.set_user_attr("gpus", nbc.context().gpu_ids)
        return trial.suggest_int("n", 0, 3)

    sampler = optuna.samplers.GridSampler({"n": range(4)})
    study = optuna.create_study(storage=f"sqlite:///{tmp_path}/study.db", sampler=sampler)
    nbc.optimize(study, objective, gpus=1, cpus=0.5)
    assert {trial.value for trial in study.trials} == {0, 1, 2, 3} and study.best_params == {"n": 0}
    assert {trial.user_attrs["gpus"][0] for trial in study.trials} == {0, 1}


def test_errors_crashes_callbacks_and_stop_are_as_in_optuna(optuna):
    def objective(trial):
        x = trial.suggest_float("x", 0, 1)
        if trial.number == 0 and not nbc.context().attempt:
            os._exit(1)
        if trial.number == 3:
            trial.study.stop()
        return x / (trial.number - 1)

    study, seen = optuna.create_study(), []
    with pytest.raises(ZeroDivisionError):
        nbc.optimize(study, objective, n_trials=9, n_jobs=1)
    nbc.optimize(study, objective, n_jobs=1, callbacks=[lambda _, trial: seen.append(trial.number)])
    assert [trial.state.name for trial in study.trials] == ["COMPLETE", "FAIL", "COMPLETE", "COMPLETE"]
    assert seen == [2, 3]
    nbc.optimize(study, lambda trial: trial.suggest_int("n", 2, 1), n_trials=1, catch=ValueError)
    assert study.trials[-1].state.name == "FAIL"
    with pytest.raises(TypeError, match="a study and then its objective"):
        nbc.optimize(objective, study)


def test_an_interrupt_keeps_the_finished_trials_and_leaves_none_running(optuna, gate, interrupt):
    study = optuna.create_study()
    threading.Thread(target=lambda: gate.reached(2) and interrupt()).start()
    with pytest.raises(KeyboardInterrupt):
        nbc.optimize(study, lambda trial: gate.pause() if trial.number > 2 else 1, catch=Exception)
    assert [trial.state.name for trial in study.trials] == ["COMPLETE"] * 3 + ["FAIL"] * 2
    until(lambda: nbc.resources().free["cpus"] == 2)


def test_it_works_inside_work_that_has_every_cpu(optuna):
    @nbc.remote(cpus=2)
    def search():
        study = optuna.create_study(directions=["minimize", "maximize"])
        nbc.optimize(study, lambda trial: (trial.suggest_int("n", 1, 1), 2), n_trials=3)
        return study

    assert [trial.values for trial in search.remote().result().trials] == [[1, 2]] * 3


def test_the_ways_that_would_lose_trials_warn(optuna):
    study = optuna.create_study()
    for mistake in (
        lambda: nbc.remote(lambda _: study.optimize(lambda trial: 1, n_trials=1)).map([0]),
        lambda: nbc.remote(lambda trial: trial.suggest_int("n", 0, 9)).map([study.ask()]),
    ):
        with pytest.warns(UserWarning, match=r"a copy of an in-memory Optuna study.*nbc\.optimize"):
            mistake()
