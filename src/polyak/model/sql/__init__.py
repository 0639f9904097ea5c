"""A model as one SQL expression. It keeps to functions that DuckDB and SQLite share, and has no subquery."""
