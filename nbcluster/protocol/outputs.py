"""What an output area shows after a series of Jupyter messages, in the form that a notebook saves."""

from typing import Any

KINDS = ("stream", "display_data", "execute_result", "error")
"""The messages that add an output."""
_MOST = 1000
_LARGEST = 4_000_000
_LONGEST_TEXT = 500_000
_DROPPED = "[nbcluster: earlier output was dropped]\n"

Output = dict[str, Any]


def _size(output: Output) -> int:
    return sum(len(str(part)) for part in (output.get("text", ""), *output.get("data", {}).values()))


class OutputArea:
    """It keeps the end of what is too much."""

    def __init__(self, outputs: tuple[Output, ...] = ()) -> None:
        self.outputs = outputs
        """Neither it nor its items are ever changed, so another thread can read it."""
        self._clears_next = False
        self._size = sum(map(_size, outputs))

    def take(self, kind: str, content: dict[str, Any]) -> None:
        if kind == "clear_output" and content["wait"]:
            self._clears_next = True
        elif kind == "clear_output" or (kind in KINDS and self._clears_next):
            self.outputs, self._clears_next, self._size = (), False, 0
        if kind == "update_display_data":
            self._update(content)
        elif kind in KINDS:
            self._add({"output_type": kind, **content})

    def _update(self, content: dict[str, Any]) -> None:
        transient = content["transient"]
        self.outputs = tuple(it | content if it.get("transient") == transient else it for it in self.outputs)
        self._size = sum(map(_size, self.outputs))

    def _add(self, output: Output) -> None:
        outputs = self.outputs
        if "text" in output:
            if outputs and outputs[-1].get("name") == output["name"]:
                output["text"] = outputs[-1]["text"] + output["text"]
                self._size -= len(outputs[-1]["text"])
                outputs = outputs[:-1]
            if len(output["text"]) > _LONGEST_TEXT:
                output["text"] = _DROPPED + output["text"][-_LONGEST_TEXT // 2 :]
        self._size += _size(output)
        dropped = 0
        while dropped < len(outputs) and (self._size > _LARGEST or len(outputs) - dropped > _MOST):
            self._size -= _size(outputs[dropped])
            dropped += 1
        note = ({"output_type": "stream", "name": "stderr", "text": _DROPPED},) if dropped else ()
        self._size += len(_DROPPED) * len(note)
        self.outputs = (*note, *outputs[dropped:], output)
