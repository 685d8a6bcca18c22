"""Turning users' values, functions, exceptions and modules into bytes and back."""
