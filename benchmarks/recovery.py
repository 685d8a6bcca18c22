"""A chain whose node is killed, for one system: `python -m benchmarks.recovery SYSTEM OUTPUT`."""

import importlib
import json
import sys
import threading
import time

from benchmarks.sampling import check

STEPS = 20
SIZE = 1_000_000
"""Bytes. Both systems leave a result of this size on the node that made it."""


def next_link(log, before):
    with open(log, "a") as file:
        file.write(".")
    return bytes([before[0] + 1]) * SIZE


def _when(condition):
    """Watch on a thread, so that the reader waits from the start. Returns the function that tells when."""
    times = []

    def watch():
        while not condition():
            time.sleep(0.01)
        times.append(time.perf_counter())

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    return lambda: thread.join(60) or times[0]


def measure(machines):
    """Seconds until the chain's end is read: from the kill, and from when the node is listed as lost."""
    log, submit = machines.folder / "runs", machines.task(next_link)
    doomed = machines.add_node()
    link = b"\0"
    for _ in range(STEPS):
        link = submit(str(log), link)
    machines.wait_without_reading(link)
    machines.add_node()
    time.sleep(6)  # Ray does not check a node's health in its first 5 s.
    check(len(log.read_text()), STEPS)

    killed = time.perf_counter()
    machines.kill(doomed)
    noticed = _when(lambda: machines.count_nodes() == 1)
    value = machines.get(link)
    read = time.perf_counter()
    check((value, len(log.read_text())), (bytes([STEPS]) * SIZE, 2 * STEPS))
    return {"from_kill": [read - killed], "from_notice": [read - noticed()]}


if __name__ == "__main__":
    with importlib.import_module(f"benchmarks.systems.{sys.argv[1]}_machines").started() as machines:
        samples = measure(machines)
    with open(sys.argv[2], "w") as output:
        json.dump(samples, output)
