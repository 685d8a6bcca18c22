"""The state machine that decides everything. It has no I/O, clock or randomness."""
