"""`unifops bench`: the public calls, timed side by side with their peers."""
