"""Run notebooks in a real kernel and print what they show. With --save, store the outputs in them."""

import argparse
from pathlib import Path

import nbformat
from nbclient import NotebookClient

WIDGET = "application/vnd.jupyter.widget-view+json"


def tidy(cell):
    """Leave out status lines that have ended, and widgets, whose models end with the kernel."""
    cell.metadata.pop("execution", None)
    cell.outputs = [output for output in cell.outputs if output.get("data", True)]
    for output in cell.outputs:
        output.get("data", {}).pop(WIDGET, None)


def show(cell, **_):
    print(f"\nIn [{cell.execution_count}]:", cell.source.replace("\n", "\n        "), end="\n\n")
    for output in cell.outputs:
        print(output.get("text") or output.get("data", {}).get("text/plain", "") + "\n", end="", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="+", type=Path)
    parser.add_argument("--save", action="store_true")
    arguments = parser.parse_args()
    for path in arguments.notebooks:
        notebook = nbformat.read(path, as_version=4)
        client = NotebookClient(
            notebook, on_cell_executed=show, coalesce_streams=True, store_widget_state=False
        )
        client.execute(cwd=path.parent)
        if arguments.save:
            for cell in notebook.cells:
                if cell.cell_type == "code":
                    tidy(cell)
            notebook.metadata.pop("language_info", None)
            nbformat.write(notebook, path)


if __name__ == "__main__":
    main()
