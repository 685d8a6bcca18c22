"""One storm in a process of its own: `python -m chaos.job SEED FAULTS`. It prints its counts as JSON."""

import json
import resource
import shutil
import sys
import tempfile
import traceback
from pathlib import Path

from chaos.storm import FAULTS_A_ROUND, Storm
from tests.support.lab import new_lab

NAMESPACES = "--in-namespaces"


def keep_evidence(storm, seed):
    folder = Path(tempfile.mkdtemp(prefix=f"chaos-seed{seed}-"))
    lab = storm.victim.lab
    shutil.copytree(lab.env["XDG_STATE_HOME"], folder / "state")
    for output in lab.folder.glob("*.out"):
        shutil.copy(output, folder)
    (folder / "events").write_text("\n".join(storm.events))
    return folder


def main(seed, faults, has_namespaces):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with new_lab() as lab:
        storm = Storm(lab, seed, has_namespaces)
        try:
            for done in range(0, faults, FAULTS_A_ROUND):
                storm.round(min(FAULTS_A_ROUND, faults - done))
                print(f"Seed {seed}: {storm.injected.total()} of {faults} faults survived", file=sys.stderr)
            storm.finish()
        except Exception:
            where = f"Its logs, its head's state and its cells and faults are in {keep_evidence(storm, seed)}"
            print(f"Seed {seed} failed. {where}\n{traceback.format_exc()}", file=sys.stderr)
            return 1
        finally:
            print(json.dumps(storm.counts()))


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), int(sys.argv[2]), NAMESPACES in sys.argv))
