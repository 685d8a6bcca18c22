"""One machine's agent: its hardware, its worker processes and their limits."""
