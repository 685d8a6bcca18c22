import nbformat
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient


def test_the_installed_kernel_has_the_magics_and_the_plain_one_does_not(tmp_path):
    assert KernelSpecManager().get_kernel_spec("nbcluster").display_name == "Python (nbcluster)"
    shown = {}
    for name in ("nbcluster", "python3"):
        notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell("%%remote\nprint(6 * 7)")])
        NotebookClient(notebook, kernel_name=name, allow_errors=True).execute(cwd=tmp_path)
        shown[name] = "".join(output.get("text", "") for output in notebook.cells[0].outputs)
    assert shown["nbcluster"] == "42\n"
    assert "`%%remote` not found" in shown["python3"]
