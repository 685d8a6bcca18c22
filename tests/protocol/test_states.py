import pytest

from nbcluster.protocol.states import ActorState, GroupState, NodeState, Status, WorkerStatus


@pytest.mark.parametrize("states", [ActorState, GroupState, NodeState, Status, WorkerStatus])
def test_a_state_equals_its_word_and_prints_as_it(states):
    for state in states:
        word = state.name.lower()
        assert state == word and state in {word}
        assert (str(state), f"{state}", f"{state:>12}") == (word, word, word.rjust(12))
