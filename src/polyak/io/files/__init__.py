"""Files and streams, read once in batches of bounded size."""
