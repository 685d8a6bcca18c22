"""An entry for each library's options, and for what can be registered with it."""

from nbcluster.process_state.libraries import numpy

ENTRIES = [*numpy.ENTRIES]
