"""A cell's results as the worker packs them, with no cluster."""

import threading

import numpy as np

from nbcluster.cells import pickled_variables
from nbcluster.cells.inputs import InputCache
from nbcluster.cells.messages import CellRequest, Input, Outcome, Retained, changes_name
from nbcluster.cells.results import Home, ResultPacker
from nbcluster.cells.scope import CellScope
from tests.cells.two_sides import over_the_wire


def run(code, in_workspace=False, **values):
    """The outcome, and its results by their names. Values of over 10 kB stay."""
    inputs = [Input(name, {name: name}, number) for number, name in enumerate(values)]
    payloads = [over_the_wire(pickled_variables.dump({name: values[name]}, {}).pickled) for name in values]
    request = CellRequest("id", code, "cell", inputs=inputs, limit=10_000, retained=Retained())
    namespace, outcome = {}, Outcome()
    scope = CellScope(request, namespace, {"__builtins__": {}}, InputCache(namespace))
    scope.enter(payloads)
    exec(code, {"np": np, "threading": threading}, namespace)
    ResultPacker(scope, outcome, Home.WORKSPACE if in_workspace else Home.PLAIN).pack(
        lambda pickled: "stored"
    )
    return outcome, {" ".join(sorted(result.about)): result for result in outcome.results}


def test_only_what_was_bound_deleted_or_changed_is_reported():
    outcome, results = run("new = read[0]\nchanged.append(1)\ndel gone", read=[1], changed=[], gone=[])
    assert results.keys() == {"new", changes_name("changed")}
    assert (outcome.changed, outcome.deleted) == (["changed"], ["gone"])


def test_a_large_value_stays_with_all_that_shares_its_objects():
    _, results = run("big = np.zeros(10_000)\nholder = [big]\nsmall = [1]")
    assert {names: each.stays for names, each in results.items()} == {"big holder": True, "small": False}
    assert results["big holder"].payload == "stored"


def test_a_workspace_keeps_a_large_value_without_pickling_it():
    _, results = run("big = np.zeros(100_000)", in_workspace=True)
    assert (results["big"].stays, results["big"].payload) == (True, None)


def test_a_result_holds_an_input_by_number_and_not_as_a_copy():
    _, results = run("holder = [data]", data=np.zeros(10_000))
    assert (results["holder"].stays, results["holder"].lenders) == (False, ["data"])


def test_an_unpicklable_result_is_explained_and_spoils_no_other():
    _, results = run("bad = {'lock': threading.Lock()}\ngood = [1]")
    assert "`bad['lock']` is a _thread.lock" in results["bad"].unpicklable
    assert not results["good"].stays
