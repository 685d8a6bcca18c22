"""Run tasks, actors, groups and cells in a real kernel while processes are killed and frozen.

It fails on a wrong value, an error that no fault explains, a hang, or a resource that does not come back.
A seed fixes the order of the work and of the faults, but not how the two interleave.
"""

import argparse
import os
import resource
import shutil
import subprocess
import sys

from chaos.storm import FAULTS_A_ROUND, Storm
from tests.support.lab import new_lab


def enter_own_mounts():
    """Start again in a mount namespace, where a small disk can be made and filled. Returns if it cannot."""
    unshare = ["unshare", "--mount", *["--map-root-user"] * (os.geteuid() != 0)]
    if shutil.which("unshare") and not subprocess.run([*unshare, "true"], capture_output=True).returncode:
        os.execvp("unshare", [*unshare, sys.executable, "-m", "chaos", *sys.argv[1:], "--own-mounts"])
    print("The spill disk will not be filled: this user cannot make a mount namespace.")


def tally(title, counts):
    parts = (f"{count:,} {name}" for name, count in sorted(counts.items(), key=lambda pair: -pair[1]))
    print(f"{sum(counts.values()):,} {title}: {', '.join(parts)}")


def main():
    parser = argparse.ArgumentParser(prog="python -m chaos", description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--own-mounts", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not arguments.own_mounts:
        enter_own_mounts()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with new_lab() as lab:
        storm = Storm(lab, arguments.seed, arguments.own_mounts)
        for done in range(0, arguments.faults, FAULTS_A_ROUND):
            storm.round(min(FAULTS_A_ROUND, arguments.faults - done))
            print(f"{sum(storm.injected.values())} faults survived", file=sys.stderr)
        outcomes = storm.finish()
    tally("faults", storm.injected)
    tally("Refs", outcomes)
    tally("remote cells", storm.cells)


main()
