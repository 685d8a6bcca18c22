"""Running the same cells locally and remotely, and requiring the same outputs and variables."""

import re

# Every variable's state, with each object that is met again shown as a reference to the first meeting.
DESCRIBE = """
def describe_variables():
    import collections, re, types
    seen = {}
    def describe(value):
        kind = type(value)
        if isinstance(value, (type, types.FunctionType, types.ModuleType)):
            return value.__name__
        if kind.__module__.startswith(("matplotlib", "IPython", "sklearn", "torch.optim")):
            return kind.__name__
        if kind in (list, dict, set) or (kind.__module__ == "__main__" and hasattr(value, "__dict__")):
            if id(value) in seen:
                return f"#{seen[id(value)]}"
            seen[id(value)] = len(seen)
            if kind in (list, set):
                return list(map(describe, value if kind is list else sorted(value, key=repr)))
            items = value if kind is dict else {k: v for k, v in sorted(vars(value).items()) if k[0] != "_"}
            return kind.__name__, {key: describe(item) for key, item in items.items()}
        return re.sub(r" at (0x)?[0-9a-fA-F]+", "", repr(value))
    for name in get_ipython().run_line_magic("who_ls", ""):
        print(name, describe(globals()[name]))
describe_variables()
"""


def outputs(cell):
    displays = [
        {kind: "a picture" if kind == "image/png" else text for kind, text in data.items()}
        for data in (*cell.displays, *(each["data"] for each in cell.contents("execute_result")))
    ]
    kinds = [
        each["msg_type"]
        for each in cell.messages
        if each["msg_type"] in ("execute_result", "error") or "image/png" in each["content"].get("data", ())
    ]
    # Where a warning was raised is a path that differs, and the end of a line comes from a terminal.
    stderr = re.sub(r"\S+\.py:\d+", "", cell.stderr)
    return cell.stdout.replace("\r\n", "\n"), stderr, displays, kinds, cell.error


def run(kernel, cells, header=lambda number: ""):
    kernel.reset()
    found = [outputs(kernel.attempt(header(number) + code)) for number, code in enumerate(cells)]
    return found, kernel.run(DESCRIBE).stdout.splitlines()


def check(kernel, cells, modes):
    expected, variables = run(kernel, cells)
    for mode, header in modes.items():
        found, found_variables = run(kernel, cells, header)
        for code, got, wanted in zip(cells, found, expected, strict=True):
            assert got == wanted, f"{mode}:\n{code}"
        assert found_variables == variables, mode
    return expected
