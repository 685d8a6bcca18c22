import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nbcluster.protocol import messages as m
from nbcluster.transport import pair
from nbcluster.transport.link import Link, ProtocolError
from tests.support import senseless
from tests.support.fuzzing import seeded

MESSAGES = st.builds(
    lambda random, kind, text: senseless.message(random, kind, lambda _: text),
    st.randoms(use_true_random=True),
    st.sampled_from(senseless.KINDS),
    st.text(max_size=5),
)


def frame_of(messages):
    link = Link()
    link.queue(messages)
    (frame,) = link.frames()
    return frame


def test_every_message_can_be_decoded():
    assert set(m.Message.__subclasses__()) == set(senseless.KINDS)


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
