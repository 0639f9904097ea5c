"""Loading rows that stay on the workers of a Dask cluster."""

from polyak.errors import require

require("distributed", "dask")
