import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nbcluster.jupyter.magics import options
from nbcluster.protocol.request import parse_request

NAMESPACE = {"n": 2, "ids": [0, 1], "zone": "a b", "wanted": {"licence": 1}}
LINES = {
    "": {},
    "--gpus=1": {"gpus": 1},
    "--gpus {n}  # two": {"gpus": 2},
    "--gpus $n --cpus={ n + 1 }": {"gpus": 2, "cpus": 3},
    "--gpu-ids {ids}": {"gpu_ids": [0, 1]},
    "--gpu-ids 0, 1": {"gpu_ids": [0, 1]},
    "--memory 4 GiB --time-limit '1.5h'": {"memory": 4 * 2**30, "time_limit": 5400},
    "--priority -1": {"priority": -1},
    "--label zone={zone} --label 'rack=#1'": {"labels": {"zone": "a b", "rack": "#1"}},
    "--resource {wanted}": {"resources": {"licence": 1}},
    """--env 'A={"n": $n}' B="$n x" C= D=a#b""": {"env": {"A": '{"n": $n}', "B": "2 x", "C": "", "D": "a#b"}},
    "--env=FLAGS=--fast": {"env": {"FLAGS": "--fast"}},
}
BAD = {
    "--cpu 1": "Did you mean --cpus",
    "--num-gpus 1": "Did you mean --gpus",
    "-g 1": "There is no option -g",
    "--gpus": "--gpus needs a value",
    "--gpus 1 --gpus 2": "--gpus is given twice",
    "--name 'a": "never closed",
    "print(1)": "is not a flag",
    "-b now": "is not a flag",
    "--background=yes": "takes no value",
    "--each core": "--each must be one of 'node', 'gpu'",
    "--each node --ranks 2": "cannot be used together",
    "--ranks 3 --ranks-per-node 2": "not a multiple",
    "--detached": "needs --workspace",
    "--out a.b": "takes names of variables",
    "--group nothing": "there is no `nothing`",
}


@pytest.mark.parametrize(("line", "keywords"), LINES.items())
def test_flags_mean_what_the_keywords_mean(line, keywords):
    assert options.parse(line, dict(NAMESPACE)).layout.request == parse_request(keywords)


@pytest.mark.parametrize(("line", "message"), BAD.items())
def test_a_bad_line_says_what_is_wrong(line, message):
    with pytest.raises((ValueError, TypeError), match=message):
        options.parse(line, dict(NAMESPACE))


PIECES = [
    *options.FLAGS,
    "-w",
    "-b",
    "--",
    *" =,'\"#{}$-",
    " ",
    " ",
    "1",
    "0.5",
    "4GB",
    "a=b",
    "{n}",
    "{ids}",
    "{wanted}",
]


@pytest.mark.slow
@settings(max_examples=600, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=10), st.sampled_from(["", " "]))
def test_any_line_is_read_or_refused_in_words(pieces, between):
    try:
        assert options.parse(between.join(pieces), dict(NAMESPACE)).layout.request.gpus >= 0
    except (ValueError, TypeError) as error:
        assert str(error).endswith((".", "?"))
