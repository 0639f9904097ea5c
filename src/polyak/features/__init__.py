"""From raw columns to the rows of a design: the schema, the terms, and kernel features."""
