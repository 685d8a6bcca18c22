"""Names for processes and for what they make, chosen without asking the head."""

import os

_LETTERS = "abcdefghjkmnpqrstuvwxyz023456789"


def new_process_id() -> str:
    """Forty random bits. What a process makes is called `<process>-<number>`."""
    return "".join(_LETTERS[byte % 32] for byte in os.urandom(8))


def maker_of(made: str) -> str:
    return made.partition("-")[0]
