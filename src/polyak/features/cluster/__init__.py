"""Loading rows that stay on the workers of a Dask cluster."""
