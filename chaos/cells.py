"""The storm's remote cells. Each story is a few cells, and the last checks what the others did."""


def plain(n):
    return [
        f"items = [{n}]",
        "%%remote\ntime.sleep(0.1)\nitems.append(1)\ntotal = sum(items)",
        f"assert (items, total) == ([{n}, 1], {n + 1}), (items, total)",
    ]


def on_a_gpu(n):
    return [
        f"%%remote --gpus 1 --retries 1\ntime.sleep(0.1)\nseen = {n} + len(nbc.context().gpu_ids)",
        f"assert seen == {n + 1}, seen",
    ]


def large_input(n):
    return [
        f"block = bytearray([{n % 200}]) * LARGE",
        "%%remote\nblock[0] += 1",
        "%%remote\nfirst = block[0], block[1]",
        f"assert first == (block[0], block[-1]) == ({n % 200 + 1}, {n % 200}), first",
    ]


def left_behind(n):
    return [
        f"%%remote --out mark\nmark, far = 1, [{n}] * 1000",
        "%%remote\nlength = len(far)",
        f"assert (length, far[0]) == (1000, {n})",
    ]


def nested(n):
    return [f"%%remote\nsums = add.map([{n}, 1], [2, 3])", f"assert sums == [{n + 2}, 4], sums"]


def in_a_workspace(n):
    return [
        f"%%remote --workspace desk\nkept = {n}",
        "%%remote --workspace desk\ntime.sleep(0.1)\nkept += 1",
        f"assert kept == {n + 1}, kept",
    ]


def in_the_background(n):
    return [f"%%remote --background\ntime.sleep(0.2)\nlate = {n}", f"assert late == {n}, late"]


def on_each_node(n):
    return [
        f"%%remote --each node\nwhere = {n}, nbc.context().node",
        f"assert all(value == ({n}, key) for key, value in where.items()), where",
    ]


def in_ranks(n):
    return [
        f"%%remote --ranks 2\ntime.sleep(0.1)\nrank = {n} + nbc.context().rank",
        f"assert list(rank.values()) == [{n}, {n + 1}], rank",
    ]


STORIES = (
    *(plain, on_a_gpu, large_input, left_behind, nested),
    *(in_a_workspace, in_the_background, on_each_node, in_ranks),
)
VARIABLES = [
    "items",
    "total",
    "seen",
    "block",
    "first",
    "mark",
    "far",
    "length",
    "sums",
    "kept",
    "late",
    "where",
    "rank",
]
