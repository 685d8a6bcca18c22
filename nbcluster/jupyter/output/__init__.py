"""Showing output under the right cell, and tracebacks with the user's lines only."""
