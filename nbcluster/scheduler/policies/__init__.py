"""Deciding where work may go and what must wait. A policy makes no transition and sends no message."""
