"""Libraries that choose at import between a terminal and a notebook, in a worker that ran tasks first."""

import importlib
import runpy
import sys
from typing import Any


def choose_again() -> None:
    """Call it once the worker has its shell."""
    pandas: Any = sys.modules.get("pandas")
    if hasattr(pandas, "set_option"):
        pandas.set_option("display.max_columns", pandas.get_option("display.max_columns") or 20)
    plotly: Any = sys.modules.get("plotly.io._renderers")
    if hasattr(plotly, "default_renderer"):
        # Reloading would make a new `renderers`, which the rest of plotly would not see.
        chosen = runpy.run_path(plotly.__file__, run_name=plotly.__name__)["default_renderer"]
        plotly.renderers.default = plotly.default_renderer = chosen


def allow_widget_bars() -> None:
    """What has imported `tqdm.auto`'s class already keeps its text bars."""
    importlib.import_module("ipykernel.zmqshell")  # Newer versions of tqdm look for it.
    for name in ("tqdm.autonotebook", "tqdm.auto"):
        if sys.modules.pop(name, None):
            vars(sys.modules["tqdm"]).pop(name.partition(".")[2], None)
