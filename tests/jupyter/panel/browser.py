"""Real JupyterLab on loopback, in a real browser."""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import nbformat
import psutil

from tests.support.waiting import is_running, until

ROOT = Path(__file__).parents[3]
PATIENCE = 90_000
_SETTINGS = {
    "@jupyterlab/apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "@jupyterlab/notebook-extension/tracker": {"windowingMode": "none"},
    "@jupyterlab/cell-toolbar-extension/plugin": {"showToolbar": False},
}


def _look_once_more(route):
    """The page's widget manager polls 2 s for a model, and gives up without looking after its last pause.

    So any widget whose state arrives in that pause shows "model not found" until the next reload.
    """
    response = route.fetch()
    last_look = r"if(this.has_model(arguments[0]))return this._models[arguments[0]];\g<0>"
    mended = re.sub(r'throw (new )?Error\("widget model not found"\)', last_look, response.text())
    route.fulfill(response=response, body=mended)


class Notebook:
    def __init__(self, page, url):
        self.page = page
        page.route("**/jupyterlab-manager/static/*.js*", _look_once_more)
        self.errors = []
        page.set_default_timeout(PATIENCE)
        page.on("console", lambda said: said.type == "error" and self.errors.append(said.text))
        page.on("pageerror", lambda error: self.errors.append(str(error)))
        page.goto(url)
        page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"
        )
        if page.evaluate("!jupyterapp.shell.leftCollapsed"):
            self.command("application:toggle-left-area")
        self.errors.clear()  # What JupyterLab says while it loads has nothing to do with the notebook.
        self._cells = 0

    def command(self, name, **arguments):
        self.page.evaluate("([name, args]) => { jupyterapp.commands.execute(name, args) }", [name, arguments])

    def start(self, source):
        """Run a new cell without waiting for it. Returns the cell."""
        self.page.evaluate(
            """([index, source]) => {
                const notebook = jupyterapp.shell.currentWidget.content;
                notebook.model.sharedModel.insertCell(index, {cell_type: 'code', source});
            }""",
            [self._cells, source],
        )
        self._cells += 1
        return self.again(self._cells - 1)

    def again(self, index):
        self.page.evaluate(
            "index => { jupyterapp.shell.currentWidget.content.activeCellIndex = index }", index
        )
        self.command("notebook:run-cell")
        return self.page.locator(".jp-Notebook .jp-CodeCell").nth(index)

    def finish(self, cell):
        cell.locator(".jp-InputPrompt").filter(has_text=re.compile(r"\d")).wait_for()
        return cell

    def run(self, source):
        cell = self.finish(self.start(source))
        errors = cell.locator('[data-mime-type="application/vnd.jupyter.error"]').all_inner_texts()
        assert not errors, errors
        return cell

    def save(self):
        self.page.evaluate("() => jupyterapp.shell.currentWidget.context.save()")

    def reload(self):
        self.save()
        self.page.reload()
        self.page.wait_for_function("window.jupyterapp?.shell.currentWidget?.context?.isReady")

    def shut_down(self):
        self.page.evaluate("() => jupyterapp.shell.currentWidget.sessionContext.shutdown()")

    def interrupt(self):
        self.page.locator('[data-command="notebook:interrupt-kernel"]').first.click()

    def set_theme(self, theme):
        self.command("apputils:change-theme", theme=f"JupyterLab {theme}")
        self.page.wait_for_selector(f'body[data-jp-theme-name="JupyterLab {theme}"]', state="attached")
        self.page.wait_for_selector("#jupyterlab-splash", state="detached")


@contextmanager
def lab(folder):
    """Yields a function that opens a new notebook, with a kernel of its own."""
    from playwright.sync_api import sync_playwright

    token = secrets.token_hex(16)
    for name, settings in _SETTINGS.items():
        path = folder / "settings" / f"{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(settings))
    environment = {key: text for key, text in os.environ.items() if key != "PYTEST_CURRENT_TEST"} | {
        "JUPYTER_TOKEN": token,
        "JUPYTER_CONFIG_DIR": str(folder / "config"),
        "JUPYTER_DATA_DIR": str(folder / "data"),
        "JUPYTER_RUNTIME_DIR": str(folder / "runtime"),
        "JUPYTERLAB_SETTINGS_DIR": str(folder / "settings"),
        "JUPYTERLAB_WORKSPACES_DIR": str(folder / "workspaces"),
        "IPYTHONDIR": str(folder / "ipython"),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
    }
    options = [
        "--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", "--expose-app-in-browser",
        # These would ask the internet for news, updates and extensions.
        "--LabApp.news_url=None", "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
    ]  # fmt: skip
    with ExitStack() as stack:
        log = stack.enter_context(open(folder / "lab.log", "w"))
        command = [sys.executable, "-m", "jupyterlab", *options]
        server = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
        stack.callback(_stop, server)
        playwright = stack.enter_context(sync_playwright())
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"),
            args=["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"],
        )
        stack.callback(browser.close)
        port = until(lambda: _port(server, folder), 90)

        def open_notebook(width=1200, height=1600, scale=1):
            name = f"{secrets.token_hex(4)}.ipynb"
            spec = {"name": "python3", "display_name": "Python 3"}
            nbformat.write(nbformat.v4.new_notebook(metadata={"kernelspec": spec}), folder / name)
            page = browser.new_page(viewport={"width": width, "height": height}, device_scale_factor=scale)
            return Notebook(
                page, f"http://127.0.0.1:{port}/lab/workspaces/w{name[:8]}/tree/{name}?token={token}"
            )

        yield open_notebook


def _port(server, folder):
    assert server.poll() is None, (folder / "lab.log").read_text()
    sockets = psutil.Process(server.pid).net_connections()
    return next((each.laddr.port for each in sockets if each.status == psutil.CONN_LISTEN), None)


def _stop(server):
    below = psutil.Process(server.pid).children(recursive=True) if server.poll() is None else []
    server.terminate()
    server.wait(60)
    until(lambda: not any(map(is_running, below)))
