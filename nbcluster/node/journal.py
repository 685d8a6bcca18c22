"""The one rotating log that a node, or a standing head, writes."""

import logging
import os
import re
from collections import deque
from logging.handlers import RotatingFileHandler

log = logging.getLogger("nbcluster")
_SIZE = 2 * 1024 * 1024
_TAIL = 64 * 1024
_news: deque[str] = deque(maxlen=100)


class _NewsHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _news.append(self.format(record)[:2100] + "\n")


def path_for(name: str, directory: str = "") -> str:
    if not directory:
        from platformdirs import user_log_dir

        directory = user_log_dir("nbcluster")
    return os.path.join(directory, re.sub(r"[^\w.-]", "_", name)[:100] + ".log")


def start(path: str, echo: int | None = None) -> None:
    """`echo` is the level from which lines go to standard error too."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    logging.raiseExceptions = False  # A full disk must not end the node.
    handlers: list[logging.Handler] = [
        RotatingFileHandler(path, maxBytes=_SIZE, backupCount=1, encoding="utf-8"),
        _NewsHandler(),
    ]
    if echo is not None:
        handlers.append(logging.StreamHandler())
        handlers[-1].setLevel(echo)
    for handler in handlers:
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
        log.addHandler(handler)
    log.setLevel(logging.INFO)


def take_news() -> str:
    """The last of what has been logged since this was last called."""
    return "".join([_news.popleft() for _ in range(len(_news))])


def tail() -> str:
    path = next(handler.baseFilename for handler in log.handlers if isinstance(handler, RotatingFileHandler))
    try:
        with open(path, "rb") as file:
            start = file.seek(max(0, os.path.getsize(path) - _TAIL))
            text = file.read().decode(errors="replace")
    except OSError as error:
        return f"The log cannot be read: {error}\n"
    return text.partition("\n")[2] if start else text
