"""Loggers' levels, filters and handlers.

A plain handler for a standard stream or a file is made again in the other process. Any other handler stays
where it is, and a worker sends it its records.
"""

import contextlib
import fcntl
import json
import logging
import os
import sys
import uuid
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from nbcluster._imports import is_installed
from nbcluster.process_state.entry import REMOVED, Contents, Entry

_THE_KERNELS = ("IPKernelApp", "ipykernel", "traitlets", "tornado", "Comm", "parso")
_DISABLED = "logging.disable"
_tokens: weakref.WeakKeyDictionary[logging.Handler, str] = weakref.WeakKeyDictionary()
_configured: set[str] = {"root"}
"""The loggers that are, or have ever been, other than new."""
send_record: Callable[[dict[str, Any]], None] | None = None
"""In a worker, the way to its client."""


class _Handler(NamedTuple):
    token: str
    """The same in every process."""
    target: tuple[Any, ...]
    """Its kind and what it writes to. Empty if it cannot be made again."""
    level: int
    formatter: Any
    filters: list[Any]


class _Forwarder(logging.Handler):
    def __init__(self, original: _Handler) -> None:
        super().__init__()
        self.original = original

    def emit(self, record: logging.LogRecord) -> None:
        logging.Formatter().format(record)  # This gives it its message, and its exception as text.
        fields = {name: each for name, each in vars(record).items() if name not in ("args", "exc_info")}
        if send_record:
            text = json.dumps({**fields, "msg": record.message}, default=str)
            send_record({"handler": self.original.token, "record": text})


def receive_record(text: str) -> None:
    message = json.loads(text)
    for handler in [each for each, token in _tokens.items() if token == message["handler"]]:
        handler.handle(logging.makeLogRecord(json.loads(message["record"])))


def _is_librarys(obj: Any) -> bool:
    """Loading a copy of it would import its library, which adds it again anyway."""
    module = getattr(obj, "__module__", "logging")
    return module != "logging" and is_installed(module)


def _target_of(handler: Any) -> tuple[Any, ...]:
    if any(map(_is_librarys, (handler.formatter, *handler.filters))):
        return ()
    if type(handler) is logging.StreamHandler and handler.stream in (sys.stdout, sys.stderr):
        return "stream", "stdout" if handler.stream is sys.stdout else "stderr", handler.terminator
    if type(handler) is logging.FileHandler:
        return "file", handler.baseFilename, handler.encoding
    return ("nothing",) if type(handler) is logging.NullHandler else ()


def _describe(handler: logging.Handler) -> _Handler:
    if isinstance(handler, _Forwarder):
        return handler.original._replace(level=handler.level)
    token, target = _tokens.setdefault(handler, uuid.uuid4().hex), _target_of(handler)
    if target[:1] == ("file",) and (file := getattr(handler, "stream", None)):
        # In mode "w" it would write over the lines that another process adds.
        fcntl.fcntl(file, fcntl.F_SETFL, fcntl.fcntl(file, fcntl.F_GETFL) | os.O_APPEND)
    if not target:
        return _Handler(token, (), handler.level, None, [])
    return _Handler(token, target, handler.level, handler.formatter, list(handler.filters))


def _make(described: _Handler) -> logging.Handler:
    match described.target:
        case "stream", name, terminator:
            handler = logging.StreamHandler(getattr(sys, name))
            handler.terminator = terminator
            return handler
        case "file", path, encoding:
            with contextlib.suppress(OSError):  # This machine may lack the folder.
                return logging.FileHandler(path, "a", encoding)
        case ("nothing",):
            return logging.NullHandler()
    return _Forwarder(described)


def _handler_for(described: _Handler) -> logging.Handler:
    known = next((each for each, token in _tokens.items() if token == described.token), None)
    handler = known or _make(described)
    _tokens[handler] = described.token
    handler.setLevel(described.level)
    if described.target and not isinstance(handler, _Forwarder):
        handler.formatter, handler.filters = described.formatter, described.filters
    return handler


def _loggers() -> Iterator[logging.Logger]:
    yield logging.root
    for name, logger in list(logging.root.manager.loggerDict.items()):
        if isinstance(logger, logging.Logger) and name.partition(".")[0] not in _THE_KERNELS:
            yield logger


def _get() -> dict[str, Any]:
    found: dict[str, Any] = {_DISABLED: logging.root.manager.disable}
    for each in _loggers():
        filters = [one for one in each.filters if not _is_librarys(one)]
        state = (
            each.level,
            bool(each.propagate),
            bool(each.disabled),
            filters,
            [*map(_describe, each.handlers)],
        )
        if state != (0, True, False, [], []) or each.name in _configured:
            _configured.add(each.name)
            found[each.name] = state
    return found


def _set(name: str, value: Any) -> None:
    if name == _DISABLED:
        return logging.disable(value)
    logger = logging.getLogger(name)
    level, logger.propagate, logger.disabled, filters, handlers = (
        (0, True, False, [], []) if value is REMOVED else value
    )
    logger.setLevel(level)
    logger.filters = [*filter(_is_librarys, logger.filters), *filters]
    logger.handlers = list(map(_handler_for, handlers))
    if not send_record and any(isinstance(each, _Forwarder) for each in logger.handlers):
        raise ValueError("one of its handlers works only in the process that made it")


def _watched() -> Iterator[Any]:
    yield from (vars(logging.root.manager), logging.root.manager.loggerDict)
    for logger in _loggers():
        yield from (vars(logger), logger.handlers, logger.filters, *map(vars, logger.handlers))


ENTRY = Entry("logging", "logging", _get, _set, Contents(_watched))
