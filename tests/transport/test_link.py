"""Numbered frames over a wire that loses them."""

import random

import pytest

from nbcluster.protocol import messages as m
from nbcluster.transport import link
from nbcluster.transport.link import Link


def carry(sender, receiver, arrives=lambda: True):
    return [message for frame in sender.frames() if arrives() for message in receiver.receive(frame)]


@pytest.mark.parametrize("seed", range(5))
def test_messages_arrive_once_and_in_order_however_many_frames_are_lost(seed):
    chance = random.Random(seed)
    ends = Link(), Link()
    sent, got = ([], []), ([], [])
    for step in range(600):
        side = chance.randrange(2)
        if step < 500:
            sent[side].append(m.Notice(str(step)))
            ends[side].queue(sent[side][-1:])
        if step >= 500 or chance.random() < 0.1:
            ends[side].heartbeat()
        loss = 0.4 if step < 500 else 0
        got[side].extend(carry(ends[side], ends[1 - side], lambda loss=loss: chance.random() >= loss))
    assert got == sent
    assert [end.backlog for end in ends] == [0, 0]


def test_a_peer_that_does_not_read_loses_only_printed_output_and_is_told():
    head, client = Link(), Link()
    for number in range(40):
        head.queue([m.Output("c-1", "stdout", "x" * 2**20), m.Settled(f"c-{number}", m.Value())])
    assert head.backlog < link.SHED_ABOVE + 2**21
    got = []
    for _ in range(5):
        head.heartbeat()
        got += carry(head, client)
        carry(client, head)
    assert [each.id for each in got if isinstance(each, m.Settled)] == [f"c-{n}" for n in range(40)]
    printed = sum(len(each.text) for each in got if isinstance(each, m.Output) and each.kind == "stdout")
    assert f"{40 * 2**20 - printed:,} characters of output dropped" in got[-1].text


def test_a_message_that_no_peer_would_take_is_replaced_by_an_explanation(monkeypatch):
    monkeypatch.setattr(link, "FRAME_LIMIT", 2 * link.BATCH)
    large = "x" * link.FRAME_LIMIT
    sender = Link()
    sender.queue(
        [
            m.Output("c-1", "display_data", large),
            m.Answer("c-q1", large.encode()),
            m.Done("lease", "c-2", m.failure("raised", large)),
            m.Notice("after"),
        ]
    )
    output, answer, done, after = carry(sender, Link())
    assert all("one message can hold" in text for text in (output.text, answer.error, done.value.note))
    assert (output.tag, answer.id, done.id, after.text) == ("c-1", "c-q1", "c-2", "after")
