"""The moving parts of the state machine: each module takes one kind of record through its life."""
