"""Deterministic solves: `minimize`, its derivatives, and many solves at once."""
