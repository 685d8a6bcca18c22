import re
from pathlib import Path

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nbcluster as nbc
from nbcluster.protocol.amounts import UNIT
from nbcluster.protocol.request import (
    ACTOR_OPTIONS,
    GROUP_OPTIONS,
    WORK_OPTIONS,
    Request,
    as_flag,
    describe,
    parse_bundle,
    parse_request,
)
from tests.support.fuzzing import seeded


def test_keywords_and_flags_give_the_same_request():
    keywords = {"cpus": 2, "gpu_ids": [0, 1], "memory": 4e9, "resources": {"licence": 0.5}, "env": {"A": 1}}
    flags = {"cpus": "2", "gpu_ids": "0-1", "memory": "4GB", "resources": ["licence=0.5"], "env": ["A=1"]}
    request = parse_request(keywords)
    assert request == parse_request(flags, spell=as_flag)
    assert describe(request) == "2 CPUs, GPU 0-1, 4 GB of memory and 0.5 of licence"


def test_a_default_yields_to_a_value_but_not_to_none():
    assert [parse_request({"retries": it}, retries=2).retries for it in (None, 0)] == [2, 0]


def test_the_environment_takes_paths_and_equals_signs():
    assert parse_request({"env": {"A": Path("/a"), "B": "x=y"}}).env == (("A", "/a"), ("B", "x=y"))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"num_gpus": 1}, "Did you mean gpus="),
        ({"gpu": 1}, "Did you mean gpus= or gpu_ids="),
        ({"memroy": "1GB"}, "Did you mean memory="),
        ({"zzz": 1}, "The options are cpus="),
        ({"gpus": 1.5}, "a whole number or a fraction of one GPU"),
        ({"gpus": 2, "gpu_ids": 0}, "gpus asks for 2 but gpu_ids names 1"),
        ({"bundle": 0}, "needs group="),
        ({"group": "g"}, r"what nbc.placement_group\(\) returned"),
        ({"detached": True}, "need name="),
        ({"resources": {"GPU": 1}}, "use gpus"),
        ({"env": {"CUDA_VISIBLE_DEVICES": "0"}}, "with gpu_ids"),
        ({"env": {"A": None}}, "a string or a number for 'A'"),
        ({"env": {"A": "\0"}}, "plain text"),
        ({"labels": ["zone"]}, "KEY=VALUE"),
        ({"if_exists": "ignore", "name": "a"}, "one of 'replace', 'reuse', 'error'"),
    ],
)
def test_a_bad_request_says_what_to_do(options, words):
    with pytest.raises((ValueError, TypeError), match=words):
        parse_request(options, ACTOR_OPTIONS)


def test_a_flags_error_is_spelt_as_flags():
    with pytest.raises(TypeError, match=r"no option --gpu\. Did you mean --gpus or --gpu-ids"):
        parse_request({"gpu": "1"}, spell=as_flag)


@pytest.mark.parametrize("key", ["CPU", "cpu", "cpus", "num_cpus"])
def test_a_bundle_takes_any_spelling_and_declared_resources(key):
    assert parse_bundle({key: 1, "licence": 2}) == Request(cpus=UNIT, resources=(("licence", 2 * UNIT),))


@pytest.mark.parametrize(
    ("bundle", "words"), [({}, "reserves nothing"), ({"CPU": 1, "cpus": 1}, "twice"), (1, "must be a dict")]
)
def test_a_bad_bundle_says_what_to_do(bundle, words):
    with pytest.raises((ValueError, TypeError), match=words):
        parse_bundle(bundle)


WORDS = st.sampled_from(
    ["1", "0.5", "4GB", "0-1", "10m", "a=1", "reuse", "\0", "\ud800", "a=\udc80", "=", ""]
)
SCALARS = WORDS | st.integers(-1, 3) | st.integers() | st.floats() | st.text() | st.booleans() | st.none()
VALUES = SCALARS | st.lists(SCALARS, max_size=2) | st.dictionaries(SCALARS, SCALARS, max_size=2)
KEYS = st.sampled_from([*ACTOR_OPTIONS, "CPU", "GPU", "licence", ""])


@seeded(400)
@given(st.dictionaries(KEYS, VALUES, max_size=3))
def test_any_options_are_refused_or_give_a_request_that_can_be_sent_and_described(options):
    for parse in (lambda: parse_request(options, ACTOR_OPTIONS), lambda: parse_bundle(options)):
        try:
            request = parse()
        except (ValueError, TypeError) as error:
            assert type(error) in (ValueError, TypeError) and str(error).endswith((".", "?"))
        else:
            arrived = msgspec.msgpack.decode(msgspec.msgpack.encode(request), type=Request)
            assert arrived == request and hash(arrived) == hash(request) and describe(arrived)


def test_the_help_names_every_option():
    assert set(ACTOR_OPTIONS) <= set(re.findall(r"\w+", nbc.remote.__doc__))
    assert set(GROUP_OPTIONS) <= set(re.findall(r"(\w+)=", nbc.placement_group.__doc__))


def test_the_reference_has_every_option_and_flag():
    page = Path(__file__).parents[2] / "docs" / "reference.md"
    assert set(ACTOR_OPTIONS) <= set(re.findall(r"`(\w+)=", page.read_text()))
    assert set(map(as_flag, WORK_OPTIONS)) <= set(re.findall(r"`(--[\w-]+)", page.read_text()))
