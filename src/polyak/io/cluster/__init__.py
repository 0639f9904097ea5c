"""Dask collections, and rows that stay on the workers of a cluster."""
