"""What it takes to run an op on parts of its arrays, whichever framework holds the parts and passes the messages."""
