"""Learning from rows that are each seen once."""
