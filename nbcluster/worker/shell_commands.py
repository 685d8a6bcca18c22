"""Keeping the last output of a `!command`, which IPython reads through pexpect."""

from typing import Any


def read_to_the_end(pexpect: Any) -> None:
    """pexpect waits for output, and then asks if the command has ended. If it has, pexpect reports the end of
    the file, and drops whatever was printed between the two steps. On a busy machine that can be everything.
    """
    usual = pexpect.spawn.read_nonblocking

    def read_nonblocking(self: Any, size: int = 1, timeout: float | None = -1) -> Any:
        try:
            return usual(self, size, timeout)
        except pexpect.EOF:
            return usual(self, size, 0)

    pexpect.spawn.read_nonblocking = read_nonblocking
