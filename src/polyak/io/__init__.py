"""Arrays, frames, files and Dask partitions, read as batches and kept as a repeatable source of row blocks."""
