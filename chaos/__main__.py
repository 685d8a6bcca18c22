"""Run every kind of work in real kernels while processes are killed and frozen, and links are cut.

It fails on a wrong value, an error that no fault explains, a hang, a second run of work that must run once,
or a leak. A seed fixes the order of the work and of the faults, but not how the two interleave.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from collections import Counter, defaultdict

from chaos.job import NAMESPACES


def namespace_prefix():
    """What gives a job mounts and a network of its own, or nothing if this user cannot have them."""
    unshare = ["unshare", "--mount", "--net", *["--map-root-user"] * (os.geteuid() != 0)]
    if all(map(shutil.which, ("unshare", "nsenter", "ip", "nft"))):
        if not subprocess.run([*unshare, "nft", "list", "tables"], capture_output=True).returncode:
            return unshare
    print("No link will be cut, disk filled or folder mirrored: that needs namespaces, ip and nft.")
    return []


def start_jobs(arguments):
    prefix = namespace_prefix()
    for number in range(arguments.jobs):
        faults = len(range(number, arguments.faults, arguments.jobs))
        job = [sys.executable, "-m", "chaos.job", str(arguments.seed + number), str(faults)]
        yield subprocess.Popen([*prefix, *job, *[NAMESPACES] * bool(prefix)], stdout=subprocess.PIPE)


def tally(title, counts):
    parts = (f"{count:,} {name}" for name, count in counts.most_common())
    print(f"{counts.total():,} {title}: {', '.join(parts)}")


def main():
    parser = argparse.ArgumentParser(prog="python -m chaos", description=__doc__)
    parser.add_argument("--faults", type=int, default=1000, help="in all jobs together")
    parser.add_argument("--seed", type=int, default=0, help="the first job's; each other job takes the next")
    parser.add_argument("--jobs", type=int, default=1, help="storms side by side, each with its own cluster")
    arguments = parser.parse_args()
    if not 0 < arguments.jobs <= arguments.faults:
        parser.error("--jobs must be from 1 to the number of faults")
    began, totals, failed = time.monotonic(), defaultdict(Counter), []
    for seed, job in enumerate(list(start_jobs(arguments)), arguments.seed):
        for title, counts in json.loads(job.communicate()[0] or "{}").items():
            totals[title].update(counts)
        failed += [str(seed)] * bool(job.returncode)
    for title, counts in totals.items():
        tally(title, counts)
    if failed:
        sys.exit(f"FAILED with seed {', '.join(failed)}.")
    print(f"Passed in {(time.monotonic() - began) / 60:.1f} minutes.")


main()
