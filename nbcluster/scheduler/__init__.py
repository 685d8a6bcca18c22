"""The state machine that decides everything. It has no I/O, clock or randomness.

Start at `scheduler.py`, which is all that the rest of nbcluster imports. `state/` holds the records,
`policies/` decides what should happen to them, `lifecycle/` makes it happen, and `views/` describes them.
"""
