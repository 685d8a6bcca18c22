"""The storm's remote cells. Each story is a few cells, and the last checks what the others did."""


def _ran(n, step=0, retries=0, copy="0"):
    """The line by which a cell counts its executions. `n` is different for each story."""
    return f"ran(f'cell {retries + 1} {n}.{step}.{{{copy}}}')"


def plain(n):
    return [
        f"items = [{n}]",
        f"%%remote\n{_ran(n)}\ntime.sleep(0.1)\nitems.append(1)\ntotal = sum(items)",
        f"assert (items, total) == ([{n}, 1], {n + 1}), (items, total)",
    ]


def on_a_gpu(n):
    return [
        f"%%remote --gpus 1 --retries 1\n{_ran(n, retries=1)}\ntime.sleep(0.1)\n"
        f"seen = {n} + len(nbc.context().gpu_ids)",
        f"assert seen == {n + 1}, seen",
    ]


def large_input(n):
    return [
        f"block = bytearray([{n % 200}]) * LARGE",
        f"%%remote\n{_ran(n)}\nblock[0] += 1",
        "%%remote\nfirst = block[0], block[1]",
        f"assert first == (block[0], block[-1]) == ({n % 200 + 1}, {n % 200}), first",
    ]


def left_behind(n):
    return [
        f"%%remote --out mark\n{_ran(n)}\nmark, far = 1, [{n}] * 1000",
        "%%remote\nlength = len(far)",
        f"assert (length, far[0]) == (1000, {n})",
    ]


def nested(n):
    return [f"%%remote\n{_ran(n)}\nsums = add.map([{n}, 1], [2, 3])", f"assert sums == [{n + 2}, 4], sums"]


def in_a_workspace(n):
    return [
        f"%%remote --workspace desk\n{_ran(n)}\nkept = {n}",
        f"%%remote --workspace desk\n{_ran(n, 1)}\ntime.sleep(0.1)\nkept += 1",
        f"assert kept == {n + 1}, kept",
    ]


def in_the_background(n):
    return [f"%%remote --background\n{_ran(n)}\ntime.sleep(0.2)\nlate = {n}", f"assert late == {n}, late"]


def queued_in_a_workspace(n):
    cell = "%%remote --workspace desk --background"
    return [
        f"{cell}\n{_ran(n)}\ntime.sleep(0.1)\nsteps = [{n}]",
        f"{cell}\n{_ran(n, 1)}\nsteps = [*steps, 1]",
        f"assert steps == [{n}, 1], steps",
    ]


def with_files(n):
    size = (10, 100_000, 2_000_000)[n % 3]
    return [
        f"Path('cell{n}.in').write_bytes(os.urandom({size}));",
        f"%%remote --label place=c\n{_ran(n)}\n"
        f"Path('cell{n}.out').write_bytes(Path('cell{n}.in').read_bytes()[::-1]);",
        f"assert Path('cell{n}.out').read_bytes() == Path('cell{n}.in').read_bytes()[::-1]",
    ]


def on_each_node(n):
    return [
        f"%%remote --each node\n{_ran(n, copy='nbc.context().node')}\nwhere = {n}, nbc.context().node",
        f"assert all(value == ({n}, key) for key, value in where.items()), where",
    ]


def in_ranks(n):
    return [
        f"%%remote --ranks 2\n{_ran(n, copy='nbc.context().rank')}\ntime.sleep(0.1)\n"
        f"rank = {n} + nbc.context().rank",
        f"assert list(rank.values()) == [{n}, {n + 1}], rank",
    ]


STORIES = (
    *(plain, on_a_gpu, large_input, left_behind, nested, with_files),
    *(in_a_workspace, in_the_background, queued_in_a_workspace, on_each_node, in_ranks),
)
VARIABLES = (
    *("items", "total", "seen", "block", "first", "mark", "far", "length"),
    *("sums", "kept", "late", "steps", "where", "rank"),
)
