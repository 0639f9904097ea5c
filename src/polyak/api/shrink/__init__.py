"""Fits that shrink categories with too many levels for a matrix, as a formula asks or by default."""
