"""The mutable objects inside a value: finding them, noticing which changed, and writing changes back."""
