"""Widgets that remote code makes hear their clicks, and an `Output` captures what it would locally."""

import pytest

CLICK = {"method": "custom", "content": {"event": "click"}}
BUTTON = """
import ipywidgets
button = ipywidgets.Button()
button.on_click(lambda _: clicks.append(len(clicks)))
display(button)
"""


def slide(value):
    return {"method": "update", "state": {"value": value}, "buffer_paths": []}


def shown_in(kernel, widget):
    """The outputs of an `Output`, whichever cell or click they were last sent for."""
    updates = sorted(
        (
            (message["header"]["date"], message["content"]["data"]["state"]["outputs"])
            for cell in kernel.cells
            for message in cell.messages
            if message["msg_type"] == "comm_msg" and message["content"]["comm_id"] == widget
            if "outputs" in message["content"]["data"].get("state", ())
        ),
        key=lambda update: update[0],
    )
    outputs = updates[-1][1] if updates else ()
    return [each.get("text") or each.get("ename") or each["data"]["text/plain"] for each in outputs]


def test_a_workspaces_button_changes_the_notebooks_variables(kernel):
    kernel.run("clicks = []")
    button = kernel.run(f"%%remote -w w{BUTTON}").widget("Button")
    kernel.finish(kernel.tell_widget(button, CLICK))
    kernel.run("clicks.append('local')")
    kernel.finish(kernel.tell_widget(button, CLICK))
    assert kernel.value("clicks") == "[0, 'local', 2]"


def test_interact_in_a_workspace_redraws(kernel):
    cell = kernel.run(
        "%%remote -w w\nfrom ipywidgets import interact\ninteract(lambda n: print(12 // n), n=(0, 6));"
    )
    slider, output = cell.widget("IntSlider"), cell.widget("Output")
    assert shown_in(kernel, output) == ["4\n"]
    kernel.tell_widget(slider, slide(6))
    kernel.until(lambda: shown_in(kernel, output) == ["2\n"])
    kernel.tell_widget(slider, slide(0))
    kernel.until(lambda: shown_in(kernel, output) == ["ZeroDivisionError"])
    assert (cell.stdout, cell.error) == ("", None)


@pytest.mark.parametrize("flags", ["", "--background", "-w w"])
def test_a_running_cell_hears_its_button(kernel, flags):
    wait = "import time\nwhile not clicks: time.sleep(0.01)\nprint('clicked')"
    cell = kernel.start(f"%%remote {flags}\nclicks = []{BUTTON}{wait}")
    kernel.tell_widget(kernel.until(lambda: cell.widget("Button")), CLICK)
    kernel.until(lambda: cell.stdout == "clicked\n")
    assert kernel.value("clicks") == "[0]"


def test_a_plain_cells_widget_says_why_it_no_longer_answers(kernel):
    cell = kernel.run(f"%%remote\nclicks = []{BUTTON}del button")
    kernel.tell_widget(cell.widget("Button"), CLICK)
    kernel.until(lambda: "This widget's cell has ended" in cell.stderr)
    assert kernel.value("clicks") == "[]"


def test_the_widget_of_a_closed_workspace_says_why_it_no_longer_answers(kernel):
    cell = kernel.run(f"%%remote -w w\nclicks = []{BUTTON}del button")
    kernel.run("%cluster close w --discard")
    kernel.until_all_is_free()
    kernel.tell_widget(cell.widget("Button"), CLICK)
    kernel.until(lambda: "the process that made it has ended" in cell.stderr)


def test_an_actors_widget_hears_its_clicks(kernel):
    cell = kernel.run("""
@nbc.remote
class Knob:
    def show(self):
        import ipywidgets
        self.slider = ipywidgets.IntSlider()
        display(self.slider)
    def read(self): return self.slider.value
knob = Knob.remote()
nbc.get(knob.show.remote())""")
    kernel.tell_widget(cell.widget("IntSlider"), slide(9))
    kernel.until(lambda: kernel.value("nbc.get(knob.read.remote())") == "9")


def test_clearing_inside_an_output_widget_leaves_the_rest_of_the_cell(kernel):
    cell = kernel.run("""%%remote
import ipywidgets
from IPython.display import clear_output
from tqdm.auto import tqdm
print('above')
out = ipywidgets.Output()
display(out)
for step in tqdm(range(3)):
    with out:
        clear_output(wait=True)
        display(step)
print('below')""")
    assert [each.get("text", "widget") for each in cell.outputs if each.get("name") != "stderr"] == [
        "above\n", "widget", "widget", "below\n",
    ]  # fmt: skip
    assert shown_in(kernel, cell.widget("Output")) == ["2"]
