"""An exception on its way to another process: its own type, its causes, and only the user's frames."""

import ast
import itertools
import os
import pickle
import sys
import traceback
import types
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from nbcluster.errors import ClusterError
from nbcluster.values import exception_state, pickling
from nbcluster.values.pickling import Pickled

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LONGEST = 16_000
_DEEPEST = 300
_MOST_MEMBERS = 15
"""As many as Python shows of an exception group."""


def is_ours(frame: types.FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_OURS)


def users_frames(tb: types.TracebackType | None) -> types.TracebackType | None:
    """Without our frames, and without the plumbing that runs between two of ours."""
    steps: list[types.TracebackType] = []
    while tb:
        if is_ours(tb.tb_frame):
            while steps and _is_plumbing(steps[-1].tb_frame):
                steps.pop()
        elif steps or not _is_plumbing(tb.tb_frame):
            steps.append(tb)
        tb = tb.tb_next
    return joined(steps)


def _is_plumbing(frame: types.FrameType) -> bool:
    module = str(frame.f_globals.get("__name__"))
    return module.startswith(("asyncio.", "concurrent.futures.", "IPython.core.interactiveshell"))


def is_stand_in(frame: types.FrameType) -> bool:
    """Whether it stands for a frame in another process."""
    return "__maker__" in frame.f_globals


def joined(steps: Sequence[types.TracebackType]) -> types.TracebackType | None:
    """A traceback of just these steps."""
    tb = None
    for step in reversed(steps):
        tb = types.TracebackType(tb, step.tb_frame, step.tb_lasti, step.tb_lineno)
    return tb


def steps_of(tb: types.TracebackType | None) -> Iterator[types.TracebackType]:
    while tb:
        yield tb
        tb = tb.tb_next


def own_frames(tb: types.TracebackType | None) -> types.TracebackType | None:
    """The user's frames that ran in this process."""
    return joined([step for step in steps_of(users_frames(tb)) if not is_stand_in(step.tb_frame)])


class Whereabouts(NamedTuple):
    """Where the real frames of a failure are, and what can be done once they have gone."""

    worker: str
    failure: int | None
    name: str
    kind: str
    recipe: bytes = b""
    """What running it again takes, if that is safe."""
    needs: tuple[str, ...] = ()
    """The stored values that the recipe refers to."""


def whereabouts_of(frame: types.FrameType) -> Whereabouts | None:
    return frame.f_globals.get("__whereabouts__")


class Frame(NamedTuple):
    file: str
    function: str
    module: str
    first_line: int
    place: tuple[int, int, int, int]
    """The first and last line, and the first and last column, of what failed."""
    whereabouts: Whereabouts | None


def _frames(tb: types.TracebackType | None, here: Whereabouts | None) -> Iterator[Frame]:
    while tb:
        code, line = tb.tb_frame.f_code, max(1, tb.tb_lineno or 0)
        positions: Any = getattr(code, "co_positions", tuple)()  # From Python 3.11.
        place: Any = next(itertools.islice(positions, max(0, tb.tb_lasti) // 2, None), (None,))
        if None in place or place[0] != line:
            place = (line, line, 0, 0)
        module = str(tb.tb_frame.f_globals.get("__name__"))
        yield Frame(
            code.co_filename,
            getattr(code, "co_qualname", code.co_name),
            module,
            max(1, code.co_firstlineno),
            place,
            whereabouts_of(tb.tb_frame) or here,
        )
        tb = tb.tb_next


@dataclass
class Raised:
    """One exception of a chain. It loads even where its class does not."""

    text: str
    error: Pickled | None
    frames: list[Frame]
    cause: "Raised | None" = None
    context: "Raised | None" = None
    members: "tuple[Raised, ...]" = ()
    """Of an exception group: their frames and chains. The exceptions themselves are in `error`."""


def describe(error: BaseException) -> str:
    text = "".join(traceback.format_exception(type(error), error, users_frames(error.__traceback__)))
    text = text.encode(errors="replace").decode()
    return text if len(text) <= _LONGEST else f"{text[: _LONGEST // 2]}\n[...]\n{text[-_LONGEST // 2 :]}"


def pack(error: BaseException, depth: int = 0, here: Whereabouts | None = None) -> Raised:
    raised = _history(error, depth, here)
    raised.error = _pickle(error)
    return raised


def copy_without_variables(error: BaseException) -> BaseException:
    """With its traceback's lines, but not its frames or its chain, which lead to its callers' variables."""
    return unpack(pack(error, depth=exception_state.LONGEST_CHAIN))


def _history(error: BaseException, depth: int, here: Whereabouts | None = None) -> Raised:
    frames = list(_frames(users_frames(error.__traceback__), here))
    if len(frames) > _DEEPEST:
        frames[_DEEPEST // 2 : -_DEEPEST // 2] = []
    text = "".join(traceback.format_exception_only(type(error), error)).strip()[:_LONGEST]
    raised = Raised(text, None, frames)
    if depth < exception_state.LONGEST_CHAIN:
        if error.__cause__:
            raised.cause = pack(error.__cause__, depth + 1)
        elif error.__context__ and not error.__suppress_context__:
            raised.context = pack(error.__context__, depth + 1)
    if depth < 3:  # A member's context can be a group that holds it, so each level multiplies the work.
        members = exception_state.members_of(error)[:_MOST_MEMBERS]
        raised.members = tuple(_history(each, depth + 1) for each in members)
    return raised


class _Salvaged:
    """Pickles as the exception, with the repr of each part that cannot be pickled."""

    def __init__(self, error: BaseException) -> None:
        def safe(value: Any) -> Any:
            try:
                _without_chain(value)
            except Exception:
                return repr(value)
            return value

        self._reduced = exception_state.salvage(error, safe)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


def _without_chain(value: Any) -> Pickled:
    """A `Raised` has the chain, so that each of its exceptions loads or fails by itself."""
    pickler = pickling.Pickler()
    pickler.takes_extras = False
    pickler.add(value)
    return pickler.result()


def _pickle(error: BaseException) -> Pickled | None:
    try:
        return _without_chain(error)
    except Exception:
        try:
            return _without_chain(_Salvaged(error))
        except Exception:
            return None


def unpack(raised: Raised) -> BaseException:
    error: BaseException = ClusterError(
        f"{raised.text}\n(That exception's type cannot be loaded in this process.)"
    )
    try:
        if raised.error:
            error = pickle.loads(raised.error.data, buffers=raised.error.buffers)
    except Exception:
        pass
    return _with_history(error, raised)


def _with_history(error: BaseException, raised: Raised) -> BaseException:
    for member, history in zip(exception_state.members_of(error), raised.members, strict=False):
        _with_history(member, history)
    if raised.cause:
        object.__setattr__(error, "__cause__", unpack(raised.cause))  # It may be a frozen dataclass.
    elif raised.context:
        object.__setattr__(error, "__context__", unpack(raised.context))
    return error.with_traceback(_traceback(raised.frames))


def _traceback(frames: list[Frame]) -> types.TracebackType | None:
    # Made in a generator that stays suspended for as long as they live, as only such a frame has no caller.
    # Else these frames would keep every caller's variables alive, actors included, until the next collection.
    maker = (_stand_in(frame) for frame in reversed(frames))
    tb = None
    for step in itertools.islice(maker, len(frames)):
        step.tb_frame.f_globals["__maker__"] = maker
        tb = types.TracebackType(tb, step.tb_frame, step.tb_lasti, step.tb_lineno)
    return tb


def _stand_in(frame: Frame) -> types.TracebackType:
    """A real frame at that place.

    IPython shows the right lines only if its code starts where the real code did.
    """
    line, last_line, column, last_column = frame.place
    offset = min(frame.first_line, line) - 1
    place: Any = {"lineno": line - offset, "end_lineno": last_line - offset}
    place |= {"col_offset": column, "end_col_offset": last_column}
    tree = ast.Module([ast.Raise(ast.Name("KeyError", ast.Load(), **place), None, **place)], [])
    code = compile(tree, frame.file, "exec").replace(co_name=frame.function, co_firstlineno=offset + 1)
    if sys.version_info >= (3, 11):
        code = code.replace(co_qualname=frame.function)
    try:
        exec(code, {"__name__": frame.module, "__whereabouts__": frame.whereabouts})
    except KeyError as error:
        step = error.__traceback__ and error.__traceback__.tb_next
    assert step
    return step
