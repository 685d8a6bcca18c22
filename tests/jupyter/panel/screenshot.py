"""Draw the README's picture: `python -m tests.jupyter.panel.screenshot`.

The panel, the scheduler and JupyterLab are real. The nodes and their measurements are scripted, so that
the picture needs no GPU. With a folder as its argument, it draws every scene there instead, in both
themes and at two widths, for looking over a change.
"""

import sys
import tempfile
from pathlib import Path

from tests.jupyter.panel.browser import ROOT, lab

_SHOW = """
from tests.jupyter.panel import scenes
from nbcluster.jupyter.panel import panel
adoption = scenes.{}().adopted()
adoption.__enter__();
"""


def main():
    folder = Path(sys.argv[1]) if sys.argv[1:] else None
    with tempfile.TemporaryDirectory() as scratch, lab(Path(scratch)) as open_notebook:
        notebook = open_notebook(width=1120, height=2000, scale=1 if folder else 2)
        page = notebook.page
        if not folder:
            page.add_style_tag(content="body { --jp-ui-font-family: Inter, 'Liberation Sans', sans-serif }")
        for scene in ("empty", "busy", "large") if folder else ("busy",):
            notebook.run(_SHOW.format(scene))
            panel = notebook.run("panel()").locator(".nbc-panel")
            panel.locator(".nbc-node").first.wait_for()
            if not folder:
                panel.screenshot(path=ROOT / "docs/images/panel.png")
                return
            for theme in ("Dark", "Light"):
                notebook.set_theme(theme)
                for width in (800, 1120):
                    page.set_viewport_size({"width": width, "height": 2000})
                    page.wait_for_function(
                        "w => jupyterapp.shell.currentWidget.node.clientWidth > w - 99", arg=width
                    )
                    panel.screenshot(path=folder / f"{scene}-{theme.lower()}-{width}.png")


if __name__ == "__main__":
    main()
