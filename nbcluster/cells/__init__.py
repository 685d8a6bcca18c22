"""What a cell reads, and how its variables move. There is no cluster in this folder."""
