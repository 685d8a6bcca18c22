"""An entry for each library's options, and for what can be registered with it."""

from nbcluster.process_state.libraries import (
    copyreg,
    ipython,
    jax,
    matplotlib,
    numpy,
    pandas,
    plotly,
    polars,
    sklearn,
    torch,
    tqdm,
)

_MODULES = (copyreg, numpy, pandas, polars, sklearn, matplotlib, ipython, plotly, torch, jax, tqdm)
ENTRIES = [entry for module in _MODULES for entry in module.ENTRIES]
