"""The last state of each widget that lives in a worker, for a page that loads and asks the kernel for all."""

import base64
import importlib
from typing import Any

_CONTROL = "jupyter.widget.control"
Path = tuple[str | int, ...]


class WidgetStates:
    def __init__(self, comm_manager: Any) -> None:
        self._comm_manager = comm_manager
        self._states: dict[str, tuple[dict[str, Any], dict[Path, str]]] = {}
        """By comm, its state and its encoded buffers. Each is replaced whole, as another thread reads it."""
        self._is_answering = False

    def note(self, kind: str, message: dict[str, Any]) -> None:
        """A worker's message, on its way to the front end."""
        content = message["content"]
        comm_id, data = content["comm_id"], content["data"]
        if kind == "comm_close":
            self._states.pop(comm_id, None)
        elif kind == "comm_open" and content["target_name"] == "jupyter.widget":
            self._answer_pages()
            self._states[comm_id] = _updated({}, {}, data, message["buffers"])
        elif comm_id in self._states and data.get("method") in ("update", "echo_update"):
            self._states[comm_id] = _updated(*self._states[comm_id], data, message["buffers"])

    def _answer_pages(self) -> None:
        """Add these widgets to the answer that ipywidgets gives for its own."""
        if self._is_answering or not self._comm_manager:
            return
        self._is_answering = True
        importlib.import_module("ipywidgets")
        usual = self._comm_manager.targets[_CONTROL]

        def opened(comm: Any, message: dict[str, Any]) -> None:
            send = comm.send
            comm.send = lambda data, buffers: send(data, buffers=[*buffers, *self._add_to(data)])
            usual(comm, message)

        self._comm_manager.targets[_CONTROL] = opened

    def _add_to(self, answer: dict[str, Any]) -> list[bytes]:
        """Returns the buffers whose paths it has added."""
        added = []
        for comm_id, (state, buffers) in self._states.copy().items():
            model = {key: state[f"_{key}"] for key in ("model_name", "model_module", "model_module_version")}
            answer["states"][comm_id] = model | {"state": state}
            for path, buffer in buffers.items():
                answer["buffer_paths"].append([comm_id, "state", *path])
                added.append(base64.b64decode(buffer))
        return added


def _updated(
    state: dict[str, Any], buffers: dict[Path, str], data: dict[str, Any], new: list[str] | None
) -> tuple[dict[str, Any], dict[Path, str]]:
    paths = list(map(tuple, data.get("buffer_paths", ())))
    replaced = {*data["state"], *(path[0] for path in paths)}
    kept = {path: buffer for path, buffer in buffers.items() if path[0] not in replaced}
    return state | data["state"], kept | dict(zip(paths, new or (), strict=True))
