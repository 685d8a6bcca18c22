"""A real kernel, driven as a front end drives it."""

import contextlib
import os
import queue
import re
import subprocess
import sys
import time
from dataclasses import dataclass, field

import zmq
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import KernelManager

from nbcluster.protocol.outputs import OutputArea
from tests.support.waiting import cluster_processes, is_running, until

END_WORK = """%cluster cancel
workspaces = get_ipython().magics_manager.registry['ClusterMagics'].notebook.workspaces
for name in list(workspaces.by_name): workspaces.close(name, discard=True)"""


@dataclass
class Cell:
    """All that has arrived for one cell, also after it finished."""

    messages: list = field(default_factory=list)
    finished: bool = False

    def contents(self, *kinds):
        return [message["content"] for message in self.messages if message["msg_type"] in kinds]

    def _stream(self, name):
        return "".join(each["text"] for each in self.contents("stream") if each["name"] == name)

    @property
    def stdout(self):
        return self._stream("stdout")

    @property
    def stderr(self):
        return self._stream("stderr")

    @property
    def value(self):
        """The text of the last expression, or None."""
        return next((each["data"]["text/plain"] for each in self.contents("execute_result")), None)

    @property
    def outputs(self):
        """What a notebook would save now."""
        area = OutputArea()
        for message in self.messages:
            area.take(message["msg_type"], message["content"])
        return area.outputs

    @property
    def displays(self):
        """The data of each display as it stands now, without those that are empty."""
        shown = (each["data"] for each in self.outputs if each["output_type"] == "display_data")
        return [data for data in shown if any(data.values())]

    def widget(self, model):
        """The id of the first widget of this kind, such as `Button`, that the cell has made, or None."""
        states = {each["comm_id"]: each["data"]["state"] for each in self.contents("comm_open")}
        return next((key for key, state in states.items() if state["_model_name"] == f"{model}Model"), None)

    @property
    def status_lines(self):
        """Every text that a display of this cell has ever had."""
        contents = self.contents("display_data", "update_display_data")
        return [text for each in contents if (text := each["data"].get("text/plain"))]

    @property
    def error(self):
        """`Type: message`, or None."""
        errors = [f"{each['ename']}: {each['evalue']}" for each in self.contents("error")]
        usage = re.findall(r"^UsageError: .*", self.stderr, re.MULTILINE | re.DOTALL)
        return "\n".join(errors + usage).strip() or None

    @property
    def traceback(self):
        lines = (line for each in self.contents("error") for line in each["traceback"])
        return re.sub(r"\x1b\[[\d;]*m", "", "\n".join(lines))


class Kernel:
    def __init__(self, cwd, env=None, prefix=()):
        self.cwd = cwd
        self._cells = {}
        self.manager = KernelManager(transport="ipc", ip=f"/tmp/nbcluster-test-{os.urandom(6).hex()}")
        argv = [*prefix, sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        self.manager._kernel_spec = KernelSpec(argv=[*argv, "--HistoryManager.enabled=False"])
        # ipykernel leaves C-level output alone when it thinks that it runs inside pytest.
        environment = {key: text for key, text in os.environ.items() if key != "PYTEST_CURRENT_TEST"}
        self.manager.start_kernel(cwd=str(cwd), env=environment | (env or {}), stdout=subprocess.DEVNULL)
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(120)
        self.pid = self.manager.provisioner.pid

    @property
    def cells(self):
        return list(self._cells.values())

    def start(self, code, allow_stdin=True):
        """Send a cell, without waiting for it."""
        request = self.client.execute(code, allow_stdin=allow_stdin, stop_on_error=False)
        return self._cells.setdefault(request, Cell())

    def cell_of(self, message):
        return self._cells.setdefault(message["parent_header"].get("msg_id"), Cell())

    def is_asking(self):
        """Not by the channel's `msg_ready`, which is a coroutine in jupyter_client 7."""
        return bool(self.client.stdin_channel.socket.get(zmq.EVENTS) & zmq.POLLIN)

    def prompt(self):
        """Wait until the kernel asks for input. Returns its `prompt`, and whether it is for a `password`."""
        self.until(self.is_asking)
        return self.client.get_stdin_msg()["content"]

    def answer(self, *lines):
        """Type one at each prompt. Returns the prompts."""
        prompts = []
        for line in lines:
            prompts.append(self.prompt()["prompt"])
            self.client.input(line)
        return prompts

    def tell_widget(self, widget, data):
        """As its view in a page does. Returns what arrives for that message."""
        message = self.client.session.msg("comm_msg", {"comm_id": widget, "data": data})
        self.client.shell_channel.send(message)
        return self._cells.setdefault(message["header"]["msg_id"], Cell())

    def until(self, condition, timeout=90):
        """Take in messages until the condition holds."""
        deadline = time.monotonic() + timeout
        while not (value := condition()):
            assert time.monotonic() < deadline, f"still false after {timeout} s"
            try:
                message = self.client.get_iopub_msg(timeout=0.05)
            except queue.Empty:
                continue
            cell = self.cell_of(message)
            if message["msg_type"] == "status":
                cell.finished = cell.finished or message["content"]["execution_state"] == "idle"
            else:
                cell.messages.append(message)
        return value

    def finish(self, cell, timeout=90):
        self.until(lambda: cell.finished, timeout)
        with contextlib.suppress(queue.Empty):
            while True:
                self.client.get_shell_msg(timeout=0)
        return cell

    def attempt(self, code, timeout=90):
        """Run a cell that may fail."""
        return self.finish(self.start(code), timeout)

    def run(self, code, timeout=90):
        """Run a cell that must not fail."""
        cell = self.attempt(code, timeout)
        assert cell.error is None, cell.traceback or cell.error
        return cell

    def value(self, code):
        return self.run(code).value

    def reset(self):
        """Delete every variable. `%reset` alone collects garbage twice, which takes up to a second."""
        self.run("from unittest.mock import patch\nwith patch('gc.collect'):\n    %reset -f")

    def clean_up(self):
        """Leave the next test no work, workspace or variable. The cluster and its workers stay."""
        self.run(END_WORK)
        self.reset()
        self.run("__import__('gc').collect();")  # A cycle may hold an actor or a stored value.

    def until_all_is_free(self):
        """An actor or a workspace that was ended holds its resources until its process has gone."""
        self.until(lambda: self.value("nbc.resources().free == nbc.resources().total") == "True")

    def interrupt(self):
        self.manager.interrupt_kernel()

    def close(self):
        """Kill the kernel, as nbval does. Nothing of its cluster may be left."""
        left = cluster_processes(self.pid) if is_running(self.pid) else ()
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)
        until(lambda: not any(map(is_running, left)))
