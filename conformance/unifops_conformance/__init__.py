"""Checks every implementation of every op against an independent float64 oracle, through the public API alone."""
