"""A slice of Arrow data travels without the rest."""

import pytest

import nbcluster as nbc
from nbcluster.values import pickling
from tests.cells.two_sides import TwoSides, over_the_wire
from tests.support.needs import need

ROWS = 20_000
SMALL = 4_000
WORDS = [None if n % 7 == 3 else f"a word that is too long for a view, {n}" for n in range(ROWS)]


@pytest.fixture(scope="module")
def pa():
    need(modules=["pyarrow"])
    import pyarrow

    return pyarrow


@pytest.fixture(scope="module")
def columns(pa):
    import numpy as np

    numbers, words, views = pa.array(range(ROWS)), pa.array(WORDS), pa.array(WORDS, pa.string_view())
    offsets, ends = pa.array(range(ROWS + 1), pa.int32()), pa.array(range(1, ROWS + 1), pa.int32())
    tags, missing = pa.array([n % 2 for n in range(ROWS)], pa.int8()), words.is_null()
    lists = [None if n % 5 == 1 else [word, "short"] for n, word in enumerate(WORDS)]
    columns = {
        "numbers": numbers,
        "flags": pa.array([True, None, False, True] * ROWS),
        "bytes": pa.array(WORDS, pa.binary_view()),
        "categories": pa.array(["b", "a", None, "c"] * (ROWS // 4)).dictionary_encode(),
        "tensors": pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(ROWS * 4).reshape(ROWS, 2, 2)),
    }
    for name, text in {"strings": words, "views": views}.items():
        columns |= {
            name: text,
            f"lists of {name}": pa.array(lists, pa.list_(pa.field("word", text.type))),
            f"large lists of {name}": pa.array(lists, pa.large_list(text.type)),
            f"fixed lists of {name}": pa.array(lists, pa.list_(text.type, 2)),
            f"list views of {name}": pa.array(lists, pa.list_view(text.type)),
            f"structs of {name}": pa.StructArray.from_arrays([numbers, text], ["n", "text"], mask=missing),
            f"maps of {name}": pa.MapArray.from_arrays(offsets, numbers, text),
            f"sparse union of {name}": pa.UnionArray.from_sparse(tags, [numbers, text]),
            f"dense union of {name}": pa.UnionArray.from_dense(tags, offsets[:-1], [numbers, text]),
            f"runs of {name}": pa.RunEndEncodedArray.from_arrays(ends, text),
            f"json of {name}": pa.json_(text.type).wrap_array(text),
        }
    return columns


def round_trip(value):
    pickled = pickling.dumps(value)
    return pickling.loads(over_the_wire(pickled)), pickled.size


@pytest.mark.parametrize(("start", "length"), [(0, 10), (1003, 10), (ROWS - 1, 1), (500, 0)])
def test_a_slice_of_any_type_is_small_and_equal(columns, start, length):
    large = []
    for name, column in columns.items():
        part = column.slice(start, length)
        copy, size = round_trip(part)
        copy.validate(full=True)
        assert (type(copy), str(copy.type)) == (type(part), str(part.type)), name
        assert copy.equals(part) and copy.to_pylist() == part.to_pylist(), name
        large += [name] * (size > SMALL)
    assert not large


def test_whole_arrays_are_not_copied(pa, columns):
    for name, column in columns.items():
        own = {buffer.address for buffer in column.buffers() if buffer}
        sent = {pa.py_buffer(buffer).address for buffer in pickling.dumps(column).buffers}
        assert sent and sent <= own, name


def test_what_holds_a_slice_is_small_too(pa, columns):
    table = pa.table({name: columns[name] for name in ("numbers", "views", "lists of strings")})
    table = table.replace_schema_metadata({"source": "a test"})[1003:1013]
    for value in (table, table.to_batches()[0], table["views"], table["lists of strings"][0]):
        copy, size = round_trip(value)
        assert copy.equals(value) and size < SMALL
    assert round_trip(table)[0].schema.metadata == {b"source": b"a test"}
    need(modules=["pandas"])
    import pandas as pd

    frame = table.to_pandas(types_mapper=pd.ArrowDtype)
    copy, size = round_trip(frame)
    assert copy.equals(frame) and size < SMALL


def test_a_slice_of_polars_lists_and_structs_is_small_and_equal():
    need(modules=["polars"])
    import polars as pl

    frame = pl.DataFrame({"word": WORDS, "list": [[word] for word in WORDS]})
    frame = frame.with_columns(struct=pl.struct("word"), kind=pl.lit("a", pl.Enum(["b", "a"])))[1003:1013]
    for value in (frame, frame["list"], frame["struct"]):
        copy, size = round_trip(value)
        assert copy.equals(value) and size < 2 * SMALL
    assert round_trip(frame)[0].schema == frame.schema
    assert round_trip(frame["list"])[0].name == "list"


def test_a_slice_that_a_cell_only_reads_has_not_changed(columns):
    sides = TwoSides(**{name: column[1003:1013] for name, column in columns.items()})
    assert sides.sent.size < len(columns) * SMALL
    assert not sides.changes()[0]


def test_a_task_gets_and_gives_only_the_slice(pa, cluster):
    cluster(cpus=1)

    @nbc.remote
    def swap(part):
        return part.get_total_buffer_size(), pa.table({"word": WORDS})[:10]

    size, part = swap.remote(pa.table({"word": WORDS})[:10]).result()
    assert size < SMALL and part.get_total_buffer_size() < SMALL
    assert part["word"].to_pylist() == WORDS[:10]


@pytest.mark.slow
def test_a_cell_gets_and_gives_only_the_slice(pa, new_kernel):
    kernel = new_kernel()
    kernel.run("""import pyarrow as pa
whole = pa.table({"n": range(100_000)})
part = same = whole[5:15]
held = [part]""")
    kernel.run("""%%remote
size = part.get_total_buffer_size()
held.append(pa.table({"n": range(100_000)})[:3])""")
    assert kernel.value("size, held[1].get_total_buffer_size()") == "(80, 24)"
    assert kernel.value("part is same is held[0], held[1]['n'].to_pylist()") == "(True, [0, 1, 2])"


def test_other_values_do_not_import_arrow(run_script):
    source = """
        import sys, fractions
        from nbcluster.values import pickling
        pickling.dumps([fractions.Fraction(1, 2)])
        print({"pyarrow", "polars"} & set(sys.modules))
    """
    assert run_script(source) == "set()\n"
