"""Remote cells' prompts, widgets and output in real JupyterLab, also after a reload of the page."""

import re

import nbformat
import pytest

from tests.jupyter.panel.browser import lab
from tests.support.needs import need
from tests.support.waiting import until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]
SETUP = """
%load_ext nbcluster
%cluster start --cpus 2
import os, time, ipywidgets
from IPython.display import clear_output

def wait_for(gate):
    while not os.path.exists(gate):
        time.sleep(0.05)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("lab")


@pytest.fixture(scope="module")
def notebook(folder):
    need("chromium", modules=("playwright", "jupyterlab"))
    with lab(folder) as open_notebook:
        notebook = open_notebook(width=900, height=2400)
        notebook.run(SETUP)
        yield notebook


def output(cell):
    return cell.locator(".jp-Cell-outputArea")


def save(notebook, folder):
    notebook.page.evaluate("jupyterapp.shell.currentWidget.context.save()")
    (path,) = folder.glob("*.ipynb")
    return nbformat.read(path, as_version=4).cells


def test_the_debugger_prompts_under_the_cell(notebook):
    notebook.finish(notebook.start("%%remote\ndef f(n):\n    return 1 / (n - 41)\nf(41)"))
    cell = notebook.start("%debug")
    prompt = cell.locator(".jp-OutputArea-stdin-item:not(.jp-OutputArea-stdin-hiding) input")
    for command in ("p n + 1000", "q"):
        prompt.fill(command)
        prompt.press("Enter")
        output(cell).get_by_text("1041").wait_for()
    cell.locator(".jp-Stdin-input").last.wait_for(state="detached")  # Until then it takes the focus.
    assert "return 1 / (n - 41)" in output(notebook.finish(cell)).inner_text()


def test_a_button_ends_a_running_loop_that_redraws_an_output_below_a_bar(notebook):
    cell = notebook.start("""%%remote
from tqdm.auto import tqdm
button, out, clicks = ipywidgets.Button(description='Enough'), ipywidgets.Output(), []
button.on_click(lambda _: clicks.append(1))
bar = tqdm(desc='steps')
display(button, out)
while not clicks:
    bar.update()
    with out:
        clear_output(wait=True)
        print('frame', bar.n)
    time.sleep(0.05)
print('stopped')
del button, out, bar""")
    output(cell).get_by_text(re.compile(r"frame \d\d")).wait_for()
    cell.get_by_role("button", name="Enough").click()
    text = output(notebook.finish(cell)).inner_text()
    assert (text.count("frame"), "steps" in text, "stopped" in text) == (1, True, True)


def test_interact_in_a_workspace_follows_its_slider(notebook):
    cell = notebook.run("%%remote -w w\nipywidgets.interact(lambda n: print('square', n * n), n=(0, 10));")
    output(cell).get_by_text("square 25").wait_for()
    for _ in range(3):  # Faster than the workspace answers.
        cell.locator(".noUi-handle").press("ArrowRight")
    output(cell).get_by_text("square 64").wait_for()
    assert output(cell).inner_text().count("square") == 1


def test_the_status_line_leaves_nothing_in_the_saved_file(notebook, folder):
    cell = notebook.start("%%remote\nwait_for('first')")
    output(cell).get_by_text("Running on local").wait_for()
    (folder / "first").touch()
    notebook.finish(cell)
    (saved,) = [each for each in save(notebook, folder) if "'first'" in each.source]
    assert saved.outputs == []


def test_background_cells_and_widgets_reach_a_page_that_was_reloaded(notebook, folder):
    widgets = notebook.run("""%%remote -w w
picture = ipywidgets.Image(value=b'<svg xmlns="http://www.w3.org/2000/svg"/>', format='svg+xml')
picture.value = b'<svg xmlns="http://www.w3.org/2000/svg" width="77" height="9"/>'
display(picture)
ipywidgets.interact(lambda n: print('cube', n**3), n=(0, 4));""")
    bodies = ["print('said', 1 + 1)\n6 * 7", "1 / 0", "print('was', 'queued')"]
    cells = [notebook.run(f"%%remote --background\nwait_for('second')\n{body}") for body in bodies]
    for cell, word in zip(cells, ["Running", "Running", "wait"], strict=True):
        output(cell).get_by_text(word).wait_for()
    save(notebook, folder)
    notebook.page.reload()
    output(cells[0]).locator(".widget-output").get_by_text("Running").wait_for()
    (folder / "second").touch()
    for cell, words in zip(cells, [["said 2", "42"], ["ZeroDivisionError"], ["was queued"]], strict=True):
        until(lambda cell=cell, words=words: all(word in output(cell).inner_text() for word in words), 90)
        output(cell).get_by_text(" after ").wait_for()
        output(cell).get_by_text("To save it, run").wait_for()
    until(lambda: widgets.locator("img").evaluate("image => image.naturalWidth") == 77)
    output(widgets).get_by_text("cube 8").wait_for()
    widgets.locator(".noUi-handle").press("ArrowRight")
    output(widgets).get_by_text("cube 27").wait_for()
