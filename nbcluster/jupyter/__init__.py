"""The notebook's side: magics, output under the right cell, and the panel."""
