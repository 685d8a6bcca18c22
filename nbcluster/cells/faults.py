"""Keeping a failure of the cell engine from looking like one of the user's code."""

import os
import traceback
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager

from nbcluster.errors import ClusterError


@contextmanager
def own_faults(doing: str) -> Iterator[None]:
    """Surrounds steps whose expected errors are all `ClusterError`s. `doing` completes "failed while"."""
    try:
        yield
    except (ClusterError, CancelledError, MemoryError, ModuleNotFoundError):
        raise
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        raise ClusterError(
            f"nbcluster failed while {doing}: {type(error).__name__}: {error} "
            f"(in {os.path.basename(place.filename)}, line {place.lineno}). This is not an error in your "
            "cell. Please report it, with the traceback that NBCLUSTER_DEBUG=1 shows."
        ) from error
