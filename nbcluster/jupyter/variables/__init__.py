"""Where each of the notebook's variables is, and bringing it here."""
