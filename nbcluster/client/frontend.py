"""Where a client shows things: a script's terminal here, a notebook or a task in the layers above."""

import functools
import json
import linecache
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from nbcluster.client import curves, garbage
from nbcluster.client.reporting import Source
from nbcluster.errors import ClusterError
from nbcluster.protocol import messages as m
from nbcluster.protocol.steering import Console
from nbcluster.protocol.views import Story


class Origin(NamedTuple):
    """Where work is being submitted from."""

    tag: str
    label: str = ""
    parent: str = ""


@functools.cache
def _script_origin(client_id: str) -> Origin:
    return Origin(f"{client_id}-0")


class Frontend:
    def origin(self, client_id: str) -> Origin:
        return _script_origin(client_id)

    def output(self, output: m.Output) -> None:
        """Called on the client's thread, and followed by `flush` after each batch."""
        if output.kind in ("stdout", "stderr"):
            (sys.stdout if output.kind == "stdout" else sys.stderr).write(output.text)
        elif output.kind == "display_data":
            print(json.loads(output.text)["data"].get("text/plain", ""))

    def log(self, output: m.Output) -> None:
        from nbcluster.process_state import logs

        logs.receive_record(output.text)

    def reporter(self) -> Source:
        """Whose run a report made now belongs to."""
        return Source("main", "main", "")

    def take_reports(self, tag: str, batch: curves.Batch) -> None:
        """From this process or from its work. Called on any thread."""
        curves.runs.add(batch)

    def peek(self, expression: str, where: object) -> Any:
        raise ClusterError("nbc.peek works in a local cell of a notebook that has run `%load_ext nbcluster`.")

    def flush(self) -> None:
        sys.stdout.flush()
        sys.stderr.flush()

    def notice(self, text: str) -> None:
        print(f"nbcluster: {text}", file=sys.stderr, flush=True)

    @contextmanager
    def waiting_line(self) -> Iterator[Callable[[str], None]]:
        """A way to say why the caller still waits. A terminal gets each new reason once."""
        said: set[str] = set()

        def say(text: str) -> None:
            if text and text not in said and len(said) < 5:
                said.add(text)
                self.notice(text)

        yield say

    @property
    def can_prompt(self) -> bool:
        """Whether `input()` would reach the user just now."""
        return True

    def refusal(self, tag: str, is_secret: bool) -> Exception | None:
        """What a prompt raises at once, if no one can ever answer the work that prints to `tag`."""
        return None

    @contextmanager
    def prompting(self, tag: str, asker: str) -> Iterator[str]:
        """Surrounds a prompt, and gives the words to put before it."""
        yield ""

    def console(self, client_id: str, tag: str = "") -> Console:
        """For a debugger in work that prints to `tag`."""
        return Console(tag)

    def users_code(self) -> Iterator[str]:
        """The program's own source."""
        yield "".join(linecache.getlines(getattr(sys.modules["__main__"], "__file__", None) or ""))

    def name_of_cell(self, filename: str) -> str:
        """Such as `In[7]`, if code with this file name came from a cell."""
        return ""

    def referrers(self, actor_id: str) -> list[str]:
        """What the user can type to reach each handle to an actor."""
        return []

    def variables(self) -> list[Any]:
        """The values of the program's own globals."""
        return list(vars(sys.modules["__main__"]).values())

    def clear_tracebacks(self, ids: set[str]) -> None:
        """Work waits for these actors, groups and streams. Free those that only the last error holds."""
        error = getattr(sys, "last_value", None)
        if error is None or not (held := garbage.held_by_error(error, ids)):
            return
        if held := held - garbage.held_by(self.variables(), held, besides=error):
            garbage.clear_error(error, held)
            self.notice(
                f"Only the traceback of the last {type(error).__name__} held what this work waits for. It "
                "has let go, so a debugger no longer has the variables of those frames."
            )

    def tell(self, story: Story) -> str:
        sentences = [story.text]
        for actor_id, who in story.handles.items():
            referrers = " and ".join(f"`{name}`" for name in self.referrers(actor_id)[:4])
            sentences.append(
                f"{who} is kept alive by {referrers or 'a handle in this program'}; drop that, or use "
                "nbc.kill()."
            )
        return " ".join(sentences)

    def kept_worker_ended(self, message: m.KeptWorkerEnded) -> None:
        """Called on the client's thread. Only a notebook's cells make a worker keep anything."""

    def close_workspace(self, name: str, discard: bool = False) -> None:
        """End a workspace, after fetching what lives only there."""
        raise ClusterError(f"Run `%load_ext nbcluster`, and then `%cluster close {name}`.")

    def before_shutdown(self, discard: bool) -> None:
        """Save what lives only in the cluster, or raise."""
