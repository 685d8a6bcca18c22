"""What a cell's code reads and assigns, found without running it."""
