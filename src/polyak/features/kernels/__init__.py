"""Kernel functions, and the features that they make of encoded rows."""
