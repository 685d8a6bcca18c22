"""`nbcluster doctor --gpu`: a few real cells on one of this machine's GPUs, in a private cluster."""

import importlib.util
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from nbcluster.api import session

_GPU = "%%remote --gpus 1\n"


class _Check(NamedTuple):
    title: str
    cells: list[str]
    """Each builds on all that came before, and must not raise."""
    failing_first: str = ""


_CHECKS = (
    _Check(
        "A private cluster starts, and finds a GPU",
        [
            "%load_ext nbcluster\nimport nbcluster\n%cluster start",
            "assert nbcluster.nodes()[0].gpus, 'there is none; the line on GPUs above says why'",
        ],
    ),
    _Check(
        "A cell computes on a GPU",
        [
            "import os, torch",
            _GPU + "assert torch.accelerator.is_available(), 'this build of torch cannot use the GPU'\n"
            "model = torch.nn.Linear(1024, 1024, bias=False).to(torch.accelerator.current_accelerator())\n"
            "model.weight.data.fill_(1)\n"
            "assert model(model.weight[0]).sum().item() == 1024**2\n"
            "first = os.getpid()",
        ],
    ),
    _Check(
        "The next cell gets the model in the same worker",
        [_GPU + "assert not model.weight.is_cpu and os.getpid() == first"],
    ),
    _Check(
        "A write through .data is found, and is fetched to the host",
        [_GPU + "model.weight.data[5, 7] = 3", "assert model.weight.is_cpu and model.weight[5, 7] == 3"],
    ),
    _Check(
        "An index out of range on the GPU loses nothing",
        ["assert noted", _GPU + "assert not model.weight.is_cpu and model.weight[5, 7].item() == 3"],
        _GPU + "noted = True\nmodel.weight[torch.tensor([9999], device=model.weight.device)].sum().item()",
    ),
    _Check(
        "A workspace keeps its model",
        [
            "%%remote -w check --gpus 1\nmodel.weight.data += 1\naddress = model.weight.data_ptr()",
            "%%remote -w check\nassert model.weight.data_ptr() == address and model.weight[5, 7].item() == 4",
        ],
    ),
)


def _error_of(shell: Any, cell: str) -> str:
    from IPython.utils.capture import capture_output

    with capture_output():
        result = shell.run_cell(cell, store_history=True)
    error = result.error_before_exec or result.error_in_exec
    return f"{type(error).__name__}: {error}" if error else ""


def _problem_of(shell: Any, check: _Check) -> str:
    if check.failing_first and not _error_of(shell, check.failing_first):
        return "the error did not reach the notebook"
    return next(filter(None, (_error_of(shell, cell) for cell in check.cells)), "")


def run() -> Iterator[tuple[str, str]]:
    """Each check's title, and what went wrong, if anything did. It stops at the first that fails."""
    if not importlib.util.find_spec("torch"):
        yield "torch is installed", "the checks need it, so run `pip install torch`"
        return
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))
    # With the user's configuration it could join a standing cluster, or start a pool's jobs.
    os.environ.update(NBCLUSTER_CONFIG=os.devnull, NBCLUSTER_CLUSTER="")
    try:
        for check in _CHECKS:
            problem = _problem_of(shell, check)
            yield check.title, problem
            if problem:
                return
    finally:
        session.shutdown(discard=True)
