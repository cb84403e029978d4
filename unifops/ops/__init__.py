"""The public ops. Each states its contract, checks its arguments once, and dispatches."""
