"""The panel, the status line and remote widgets in real JupyterLab, as a user sees them."""

import psutil
import pytest

from tests.jupyter.panel.browser import lab
from tests.support.needs import need
from tests.support.waiting import until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]
MARKUP = "<img src=x onerror=window.hacked=true>"
SETUP = """
%load_ext nbcluster
import os, time
import nbcluster as nbc
nbc.init(cpus=2, simulate_gpus=2, gpu_ids=[])

def wait_for(gate):
    while not os.path.exists(gate):
        time.sleep(0.05)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("lab")


@pytest.fixture(scope="module")
def opened(folder):
    need("chromium", modules=("playwright", "jupyterlab"))
    with lab(folder) as open_notebook:
        notebook = open_notebook(width=800)
        notebook.run(SETUP)
        notebook.run("%cluster")
        yield notebook


@pytest.fixture
def notebook(opened):
    opened.errors.clear()
    yield opened
    if opened.page.locator(".jp-InputPrompt", has_text="*").count():
        opened.interrupt()  # So that one failure does not hold up the tests after it.
    assert not opened.errors


@pytest.fixture
def panel(notebook):
    return notebook.page.locator(".nbc-panel")


def row(panel, name):
    return panel.locator(".nbc-work > .nbc-row").filter(has=panel.page.get_by_title(name, exact=True))


def see(where, text):
    """The text that is saved in a widget's place says the same, and is hidden."""
    where.get_by_text(text).locator("visible=true").first.wait_for()


def test_a_remote_cell_is_on_its_gpu_while_it_runs_and_the_stop_button_ends_it(notebook, panel):
    cell = notebook.start("%%remote --gpu-ids 1 --name train\nwait_for('never')")
    see(panel.locator('[data-gpu="1"]'), "train")
    see(panel.locator('[data-gpu="0"]'), "free")
    see(cell.locator(".jp-OutputArea"), "simulated GPU 1")
    assert "*" in cell.locator(".jp-InputPrompt").inner_text()
    notebook.interrupt()
    see(notebook.finish(cell), "KeyboardInterrupt")
    see(panel.locator('[data-gpu="1"]'), "free")


def test_a_waiting_task_says_why_and_cancel_cancels_the_background_cell_in_its_way(notebook, panel):
    notebook.run("%%remote --background --gpus 2 --name hog\nwait_for('never')")
    see(row(panel, "hog"), "Running")
    notebook.run("ref = nbc.remote(time.time).options(gpus=1, name='patient').remote()")
    see(row(panel, "patient"), "are held by cell 'hog'")
    row(panel, "hog").get_by_role("button", name="Cancel").click()
    see(row(panel, "hog"), "Cancelled")
    see(row(panel, "patient"), "Done")


def test_stack_and_cancel_answer_while_a_cell_waits(notebook, panel):
    notebook.run("ref = nbc.remote(wait_for).options(gpus=2, name='holder').remote('never')")
    cell = notebook.start("%%remote --gpus 1 --name next\n6 * 7")
    see(row(panel, "next"), "are held by task 'holder'")
    row(panel, "holder").get_by_role("button", name="Stack").click()
    see(panel.locator(".nbc-stack"), "in wait_for")
    notebook.page.wait_for_function(
        "jupyterapp.shell.currentWidget.sessionContext.kernelDisplayStatus == 'busy'"
    )
    row(panel, "holder").get_by_role("button", name="Cancel").click()
    see(notebook.finish(cell).locator(".jp-OutputArea"), "42")


def test_abort_ends_a_cell_that_goes_on_after_cancel_and_keeps_its_variables(notebook, panel):
    cell = notebook.start(
        "%%remote --name stubborn\nepoch = 3\nwhile True:\n"
        "    try: print('training'); wait_for('never')\n    except KeyboardInterrupt: pass"
    )
    see(cell.locator(".jp-OutputArea"), "training")
    for name in ("Cancel", "Abort", "Confirm"):
        row(panel, "stubborn").get_by_role("button", name=name).click()
    see(notebook.finish(cell), "CancelledError")
    assert notebook.run("epoch").locator(".jp-OutputArea-output").inner_text().strip() == "3"


def test_the_tab_key_meets_the_buttons_from_top_to_bottom(notebook, panel):
    for name in "abc":
        notebook.run(f"{name} = nbc.remote(wait_for).options(gpus=2, name='{name}').remote('never')")
        see(row(panel, name), "Cancel")
    see(row(panel, "a"), "Stack")
    panel.get_by_role("button").first.focus()
    places = []
    for _ in range(4):
        places.append(notebook.page.locator(".nbc-panel button:focus").bounding_box())
        notebook.page.keyboard.press("Tab")
    assert places == sorted(places, key=lambda box: (box["y"], box["x"]))
    assert len({box["y"] for box in places}) == 3
    notebook.run("%cluster cancel")


def test_markup_is_shown_as_text_and_a_traceback_stays_open(notebook, panel):
    notebook.run(
        f"def fail(): raise ValueError({MARKUP!r})\n"
        f"refs = [nbc.remote(fail).options(name={MARKUP!r}).remote()]"
    )
    failed = row(panel, MARKUP)
    assert failed.locator(".nbc-name b").inner_text() == MARKUP
    failure = panel.locator(".nbc-failure", has_text=MARKUP)
    failure.locator("summary").click()
    notebook.run("refs.append(nbc.remote(time.time).options(name='later').remote())")
    see(row(panel, "later"), "Done")
    assert failure.locator("pre").is_visible()
    assert f"ValueError: {MARKUP}" in failure.locator("pre").inner_text()
    assert not panel.locator("img").count() and not notebook.page.evaluate("window.hacked")


def test_the_tabs_show_processes_and_logs_and_nothing_spills_at_800_px(notebook, panel):
    card = notebook.run(
        "@nbc.remote\nclass Server:\n    def ping(self): ...\n"
        "Server.options(name='a-long-name-' * 20, gpus=0.5, cpus=0.5).remote()"
    )
    see(card.locator(".nbc-card"), "Alive")
    see(panel.locator('[data-gpu="0"]'), "½")
    for tab, content in (("Processes", ".nbc-process"), ("Logs", ".nbc-log pre"), ("Timeline", ".nbc-track")):
        panel.get_by_role("tab", name=tab).click()
        panel.locator(content).first.wait_for()
        for box in (panel, card.locator(".jp-OutputArea-output").last):
            assert box.evaluate("box => box.scrollWidth <= box.clientWidth")
    server = row(panel, "a-long-name-" * 20)
    server.get_by_role("button", name="Kill").dblclick()
    server.get_by_role("button", name="Confirm", disabled=False).wait_for()
    assert "Alive" in server.inner_text()
    server.get_by_role("button", name="Confirm").click()
    see(card, "was killed from the panel")
    see(server, "lived for")


def test_a_progress_bar_made_in_a_remote_cell_moves_while_the_cell_runs(notebook, folder):
    cell = notebook.start(
        "%%remote\nfrom tqdm.notebook import tqdm\n"
        "for step in tqdm(range(3), mininterval=0, miniters=1):\n    wait_for(f'step {step}')"
    )
    for step in range(3):
        see(cell.locator(".widget-hbox"), f"{step}/3")
        (folder / f"step {step}").touch()
    see(notebook.finish(cell).locator(".widget-hbox"), "3/3")


def test_a_flame_graph_has_each_call_under_its_caller_and_code_stays_text(notebook):
    cell = notebook.run(
        "%%remote --profile\ndef rest(): time.sleep(0.1)\n"
        f"rest(); time.sleep(0.1)  # {MARKUP}\ntime.sleep(0.1)"
    )
    see(cell.locator(".nbc-profile"), MARKUP)
    first, call, second = (
        cell.locator(f'.nbc-profile [title^="{title}"]').bounding_box()
        for title in ("line 3", "rest", "line 4")
    )
    assert first["y"] == second["y"] < call["y"]
    assert first["x"] <= call["x"] < call["x"] + call["width"] < second["x"]
    assert notebook.page.evaluate("window.hacked") is None


def test_it_follows_the_theme(notebook, panel):
    def colours():
        return panel.evaluate("box => [getComputedStyle(box).color, getComputedStyle(box).backgroundColor]")

    assert colours() == ["rgba(0, 0, 0, 0.87)", "rgb(255, 255, 255)"]
    notebook.set_theme("Dark")
    assert colours() == ["rgba(255, 255, 255, 0.87)", "rgb(17, 17, 17)"]


def veil(panel):
    """What is written over a panel that is not live."""
    return panel.evaluate(
        """box => {
            const veil = getComputedStyle(box, '::after');
            return veil.visibility == 'visible' && veil.content != 'none' ? veil.content : '';
        }"""
    )


def test_a_kernel_that_does_not_answer_is_not_shown_as_live(notebook, panel):
    kernel = psutil.Process(int(notebook.run("os.getpid()").locator(".jp-OutputArea-output").inner_text()))
    notebook.run("ref = nbc.remote(wait_for).options(name='steady').remote('never')")
    see(row(panel, "steady"), "Running")
    panel.and_(notebook.page.locator(".nbc-tick, .nbc-tock")).wait_for()
    kernel.suspend()
    try:
        until(lambda: "The kernel does not answer" in veil(panel))
    finally:
        kernel.resume()
    until(lambda: not veil(panel))


def test_a_sweeps_curves_grow_side_by_side_in_its_cell_and_in_the_panel(notebook, panel, folder):
    cell = notebook.start(f"""
@nbc.remote(cpus=0)
def fit(rate):
    for step in range(4):
        nbc.report(run=f'{MARKUP} {{rate}}', loss=rate - step / 4)
        if step == 1:
            wait_for('half')
fit.map([1, 2], progress=False);""")
    for values in (["0.75", "1.75"], ["0.25", "1.25"]):
        for chart in (cell.locator(".nbc-chart"), panel.locator(".nbc-chart")):
            for value in values:
                see(chart.locator(".nbc-runs"), value)
            lines = chart.evaluate(
                """chart => [...chart.querySelectorAll('.nbc-line')].map(
                    line => [line.getBoundingClientRect().width > 100, getComputedStyle(line).stroke])"""
            )
            assert [is_wide for is_wide, _ in lines] == [True, True] and lines[0][1] != lines[1][1]
        (folder / "half").touch()
    notebook.finish(cell)
    assert not notebook.page.evaluate("window.hacked")


def test_it_returns_after_a_reload_and_keeps_its_last_state_when_its_kernel_has_gone(opened):
    """It is last, as it ends the kernel."""
    notebook, page = opened, opened.page
    panel = page.locator(".nbc-panel").first
    notebook.start("%%remote --name long\nwait_for('never')")
    see(row(panel, "long"), "Running")
    assert not page.locator(".nbc-saved").first.is_visible()

    notebook.reload()
    row(panel, "long").get_by_role("button", name="Cancel").click()
    see(row(panel, "long"), "Cancelled")

    notebook.run("%cluster")
    notebook.run("nbc.remote(wait_for).options(name='last').remote('never')")
    see(row(panel, "last"), "Running")
    notebook.shut_down()
    until(lambda: "Its kernel has ended" in veil(panel))
    assert not panel.get_by_text("Live", exact=True).is_visible()

    notebook.reload()
    see(page.locator(".nbc-saved"), "task last: running")
    see(page.locator(".nbc-saved"), "last (Ref): running")
    missing = page.locator(".jp-CodeCell").nth(1).get_by_text("model not found")
    missing.wait_for(state="attached")
    assert not missing.is_visible()
