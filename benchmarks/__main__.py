"""Measure nbcluster beside its peers and at scale. Run it under tests/bin/loopback-only.

The exit status is 1 if a result is wrong or a target is missed.
"""

import argparse
import importlib.util
import itertools
import os
import socket
import subprocess
import sys
import tempfile
from functools import partial

import psutil

from benchmarks import (
    experiments,
    files,
    fine_tuning,
    gpu,
    libraries,
    link,
    nodes,
    report,
    runtime,
    scale,
    table,
    variables,
)
from benchmarks.workloads import WORKERS

FINDINGS = {"runtime": runtime, "experiments": experiments}
"""The parts whose rows each yield findings."""
DEFAULT_PARTS = ("table", *FINDINGS, "variables", "gpu", "files", "link", "nodes")
PARTS = (*DEFAULT_PARTS, "fine_tuning", "libraries", "scale", "panel")
ROWS = {
    "table": table.ROWS,
    **{part: module.MEASUREMENTS for part, module in FINDINGS.items()},
    "variables": variables.VALUES,
    "link": link.MEASUREMENTS,
    "scale": scale.MEASUREMENTS,
}
PEERS = ("ray", "distributed", "ipyparallel")


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--parts",
        nargs="+",
        choices=PARTS,
        help=f"default: {', '.join(DEFAULT_PARTS)}, or those of --rows",
    )
    parser.add_argument(
        "--rows", nargs="+", choices=list(itertools.chain(*ROWS.values())), help="default: all"
    )
    parser.add_argument("--systems", nargs="+", choices=table.SYSTEMS, help="default: all")
    parser.add_argument("--device", choices=gpu.WIDTHS, default="standin", help="for the part `gpu`")
    parser.add_argument("--write", action="store_true", help="put the figures and the plot in docs/")
    arguments = parser.parse_args()
    if arguments.write and (arguments.rows or arguments.systems):
        parser.error("--write needs every row and system, so that the page shows one run")
    if arguments.rows:
        named = {part for part, rows in ROWS.items() if rows.keys() & arguments.rows}
        arguments.parts = {*named, *(arguments.parts or ())}
    arguments.parts = arguments.parts or DEFAULT_PARTS
    arguments.systems = arguments.systems or list(table.SYSTEMS)
    beside_ray = any(
        module.BESIDE_RAY & {*(arguments.rows or ROWS[part])}
        for part, module in FINDINGS.items()
        if part in arguments.parts
    )
    if ("table" in arguments.parts or beside_ray) and arguments.systems != [table.US]:
        if missing := [peer for peer in PEERS if not importlib.util.find_spec(peer)]:
            parser.error(f"{', '.join(missing)} missing: pip install '.[bench]', or use --systems nbcluster")
        links = {name for name, card in psutil.net_if_stats().items() if card.isup}
        if links != {socket.if_indextoname(1)}:
            parser.error("the peers open ports and Ray calls out, so run this under tests/bin/loopback-only")
    return arguments


def level_the_field(home):
    """The same two cores for everyone, no one's own settings, and bytecode as a usual installation has it."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:WORKERS])
    for name in ("NBCLUSTER_CLUSTER", "NBCLUSTER_CONFIG", "PYTHONDONTWRITEBYTECODE"):
        os.environ.pop(name, None)
    os.environ.update(dict.fromkeys(("JUPYTER_CONFIG_DIR", "IPYTHONDIR", "XDG_STATE_HOME"), home))


def run_table(arguments):
    rows = [row for row in table.ROWS if row in (arguments.rows or table.ROWS)]
    medians = table.measure(arguments.systems, rows)
    if arguments.write:
        report.plot(medians)
    holds = [table.verdict(table.ROWS[row], figures)[2] for row, figures in medians.items()]
    peers = PEERS if len(arguments.systems) > 1 else ()
    return f"{report.table(medians)}\n\n{report.machine(peers)}", False not in holds


def run_findings(module, arguments):
    found, names = [], [name for name in module.MEASUREMENTS if not arguments.rows or name in arguments.rows]
    for name in names:
        print(f"Measuring {name}", file=sys.stderr)
        found += module.MEASUREMENTS[name](arguments.systems)
    machine = report.machine(["ray"] * ("ray" in arguments.systems and bool(module.BESIDE_RAY & {*names})))
    return f"{report.findings(found)}\n\n{machine}", all(each.holds is not False for each in found)


def run_variables(arguments):
    names = [name for name in variables.VALUES if name in (arguments.rows or variables.VALUES)]
    rows, found = variables.measure(names)
    holds = [*(variables.holds(seconds) for *_, seconds in rows), *(each.holds for each in found)]
    machine = report.machine(("pandas", "networkx"))
    return f"{report.costs(rows)}\n\n{report.findings(found)}\n\n{machine}", all(holds)


def run_fine_tuning(arguments):
    found = list(fine_tuning.measure())
    machine = report.machine(("torch", "transformers"))
    return f"{report.findings(found)}\n\n{machine}", all(each.holds for each in found)


def run_libraries(arguments):
    found = libraries.measure()
    return f"{report.findings([found])}\n\n{report.machine(libraries.PACKAGES)}", found.holds


def run_gpu(arguments):
    found = list(gpu.measure(arguments.device))
    machine = f"{report.machine(('torch',))} The device is `{arguments.device}`."
    return f"{report.findings(found)}\n\n{machine}", all(each.holds is not False for each in found)


def run_files(arguments):
    if missing := files.missing():
        return f"Files were not measured, as that needs {missing}.", True
    found = list(files.measure())
    return f"{report.findings(found)}\n\n{report.machine()}", all(each.holds for each in found)


def run_link(arguments):
    if missing := link.missing():
        return f"The slow link was not measured, as that needs {missing}.", True
    found = list(link.measure([row for row in link.MEASUREMENTS if row in (arguments.rows or [row])]))
    return f"{report.findings(found)}\n\n{report.machine()}", all(it.holds is not False for it in found)


def run_nodes(arguments):
    if missing := nodes.missing():
        return f"Many nodes were not measured, as that needs {missing}.", True
    return f"{report.findings(list(nodes.measure()))}\n\n{report.machine()}", True


def run_scale(arguments):
    found = []
    for name, measurement in scale.MEASUREMENTS.items():
        if name in (arguments.rows or scale.MEASUREMENTS):
            print(f"Measuring {name}", file=sys.stderr)
            found += measurement()
    return f"{report.findings(found)}\n\n{report.machine()}", all(it.holds is not False for it in found)


def run_panel(arguments):
    done = subprocess.run([sys.executable, "-m", "benchmarks.panel_cost"], stdout=subprocess.PIPE, text=True)
    return f"```\n{done.stdout.strip()}\n```\n\n{report.machine()}", done.returncode == 0


def main():
    arguments, missed = parse_arguments(), False
    with tempfile.TemporaryDirectory() as home:
        level_the_field(home)
        runs = (
            run_table,
            *(partial(run_findings, module) for module in FINDINGS.values()),
            run_variables,
            run_gpu,
            run_files,
            run_link,
            run_nodes,
            run_fine_tuning,
            run_libraries,
            run_scale,
            run_panel,
        )
        for part, run in zip(PARTS, runs, strict=True):
            if part in arguments.parts:
                busy = psutil.cpu_percent(1)
                text, holds = run(arguments)
                if (busy := max(busy, psutil.cpu_percent(1))) > 30:
                    text += f"\n**Other programs kept the machine up to {busy:.0f}% busy, so expect noise.**"
                print(f"\n{text}\n", flush=True)
                missed |= not holds
                if arguments.write:
                    report.write(part, text)
    return int(missed)


sys.exit(main())
