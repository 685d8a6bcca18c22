"""Counting executions. Work appends its ticket to one file as it begins: `KIND MOST ID`."""

from collections import Counter


class Runs:
    def __init__(self, path):
        self.path = path
        self.path.touch()
        self._read, self._seen = 0, Counter()
        self.once, self.repeated = Counter(), Counter()
        """By kind: the work that must run once and has run, and the runs that `retries` allowed again."""

    def too_many(self):
        """Take in the new tickets, and list those that ran more often than they may."""
        with self.path.open("rb") as file:
            file.seek(self._read)
            lines = [line for line in file if line.endswith(b"\n")]
        self._read += sum(map(len, lines))
        found = []
        for line in map(bytes.decode, lines):
            kind, most, name = line.split()
            self._seen[line] += 1
            if (runs := self._seen[line]) > int(most):
                found.append(f"{kind} {name} ran {runs} times, and may run {most}")
            elif runs > 1:
                self.repeated[kind] += 1
            elif most == "1":
                self.once[kind] += 1
        return found
