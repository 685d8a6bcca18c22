import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nbcluster import ClusterError
from nbcluster.transport import cluster_file
from nbcluster.transport.keys import is_key, new_keys
from tests.support.fuzzing import seeded

FILE = cluster_file.ClusterFile(name="lab", address="tcp://127.0.0.1:7700", keys=new_keys())
DATA = cluster_file.dump_line(FILE)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.just("\ud800" * 40)
JSON = st.recursive(SCALARS, lambda it: st.lists(it) | st.dictionaries(st.text(), it), max_leaves=4)


def check_usable_or_refused(data):
    try:
        file = cluster_file.parse(data, "lab.json")
    except ClusterError as error:
        assert "lab.json" in str(error)
        assert FILE.keys.member[:20] not in str(error)
    else:
        assert is_key(file.keys.server) and is_key(file.keys.member)
        assert 0 <= cluster_file.host_and_port(file.address)[1] <= 65535
        assert cluster_file.parse(cluster_file.dump_line(file), "lab.json") == file


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_is_read_however_an_editor_saved_it(encoding):
    assert cluster_file.parse(DATA.decode().replace("\n", "\r\n").encode(encoding), "lab.json") == FILE


@pytest.mark.parametrize("data", [b"", b"[" * 60_000, b"9" * 60_000, DATA[:-9], b"\xff\xfe\x00"], ids=len)
def test_what_is_no_cluster_file_is_refused(data):
    with pytest.raises(ClusterError, match=r"lab\.json is not a usable cluster file"):
        cluster_file.parse(data, "lab.json")


@seeded(200)
@given(st.integers(0, len(DATA)), st.integers(0, 8), st.binary(max_size=8))
def test_damaged_bytes_give_a_usable_file_or_an_error_without_the_key(start, length, other):
    check_usable_or_refused(DATA[:start] + other + DATA[start + length :])


@seeded(200)
@given(st.sampled_from([*FILE.__struct_fields__, *FILE.keys.__struct_fields__, "unknown"]), JSON)
def test_any_value_in_any_field_gives_a_usable_file_or_an_error_without_the_key(field, value):
    fields = json.loads(DATA)
    (fields["keys"] if field in fields["keys"] else fields)[field] = value
    check_usable_or_refused(json.dumps(fields).encode())
