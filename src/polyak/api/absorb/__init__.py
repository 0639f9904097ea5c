"""Fits whose formula absorbs categories, as in `y ~ x | g + h`."""
