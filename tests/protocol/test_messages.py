import contextlib
import random
import typing

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nbcluster.protocol import messages as m
from nbcluster.scheduler import queries
from nbcluster.transport import pair
from nbcluster.transport.link import Link, ProtocolError
from tests.protocol import wire_format
from tests.support import senseless
from tests.support.fuzzing import seeded

MESSAGES = st.builds(
    lambda rng, kind, text: senseless.message(rng, kind, lambda _: text),
    st.randoms(use_true_random=True),
    st.sampled_from(senseless.KINDS),
    st.text(max_size=5),
)


def frame_of(messages):
    link = Link()
    link.queue(messages)
    (frame,) = link.frames()
    return frame


def by_name(kind):
    return kind.__name__


def test_every_message_and_query_is_in_its_union():
    assert set(m.Message.__subclasses__()) == set(senseless.KINDS)
    assert set(m.Query.__subclasses__()) == set(wire_format.QUERIES)


def test_every_query_has_exactly_one_place_that_answers_it():
    answered = [*queries.ANSWERS, *queries.FOR_A_NODE, *queries.FOR_THE_HEAD]
    assert sorted(answered, key=by_name) == sorted(typing.get_args(m.AnyQuery), key=by_name)


@pytest.mark.parametrize("kind", m.Message.__subclasses__(), ids=by_name)
def test_every_message_can_be_decoded(kind):
    for seed in range(20):
        message = senseless.complete(random.Random(seed), kind)
        assert m.decode_batch(m.encode([message])) == [message]


@pytest.mark.parametrize("kind", typing.get_args(m.AnyQuery), ids=by_name)
def test_every_query_and_its_answer_can_be_decoded(kind):
    for seed in range(5):
        ask = m.Ask("id", senseless.complete(random.Random(seed), kind))
        assert m.decode_batch(m.encode([ask])) == [ask]
        answer = senseless.complete(random.Random(seed), kind.answer_type())
        assert ask.query.decode_answer(m.encode(answer)) == answer


@pytest.mark.parametrize("kind", [m.Assignment, m.Allocation], ids=by_name)
def test_what_a_node_hands_a_worker_can_be_decoded(kind):
    record = senseless.complete(random.Random(0), kind)
    assert msgspec.msgpack.decode(m.encode(record), type=kind) == record


def test_the_wire_version_changes_with_any_message():
    advice = "Raise WIRE_VERSION if a message has changed, then run `python -m tests.protocol.wire_format`."
    recorded = wire_format.recorded(m.WIRE_VERSION)
    assert recorded.exists(), advice
    assert wire_format.describe().splitlines() == recorded.read_text().splitlines(), advice


def test_any_change_to_a_record_changes_the_description():
    variants = [
        [("a", int), ("b", str)],
        [("b", str), ("a", int)],
        [("a", int), ("b", bytes)],
        [("a", int), ("b", str, "")],
        [("a", int), ("b", str, "other")],
        [("a", int), ("b", str), ("c", int)],
    ]
    inner = [msgspec.defstruct("Inner", fields, bases=(m.Record,)) for fields in variants]
    outer = [msgspec.defstruct("Outer", [("parts", list[kind])], bases=(m.Record,)) for kind in inner]
    assert len({wire_format.describe([kind]) for kind in outer}) == len(variants)


@seeded(100)
@given(st.lists(MESSAGES, min_size=1, max_size=4), st.integers(1, 50))
def test_messages_arrive_whole_over_a_link_and_in_any_pieces_over_a_stream(messages, step):
    reader, data = pair.StreamReader(), pair.stream_frame(messages) * 2
    pieces = [each for start in range(0, len(data), step) for each in reader.feed(data[start : start + step])]
    # Compared as bytes, because NaN equals nothing.
    assert m.encode(pieces) == m.encode(messages * 2)
    assert m.encode(Link().receive(frame_of(messages))) == m.encode(messages)


@seeded(400)
@given(MESSAGES, st.floats(0, 1), st.integers(0, 4), st.binary(max_size=6))
def test_a_damaged_frame_gives_messages_or_a_protocol_error(message, where, length, other):
    frame = frame_of([message])
    start = int(where * len(frame))
    with contextlib.suppress(ProtocolError):
        arrived = Link().receive(frame[:start] + other + frame[start + length :])
        assert all(type(each) in senseless.KINDS for each in arrived)


HEADER = frame_of([m.Stop("")]).removesuffix(m.encode([m.Stop("")]))
PAYLOADS = {
    "an unknown kind": m.encode([["Shutdown"]]),
    "a missing field": m.encode([["Submit", "id"]]),
    "a wrong type": m.encode([["Release", "id"]]),
    "a list of four billion": b"\xdd\xff\xff\xff\xff",
    "text that is not UTF-8": b"\x91\x92\xa4Stop\xa1\xff",
    "endless nesting": b"\x91" + b"\x93\xa5Relay\xa0" * 100_000,
}


@pytest.mark.parametrize("payload", PAYLOADS)
def test_a_malformed_message_is_a_protocol_error(payload):
    with pytest.raises(ProtocolError, match="a malformed message"):
        Link().receive(HEADER + PAYLOADS[payload])
