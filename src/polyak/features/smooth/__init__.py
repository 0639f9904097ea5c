"""Smooth curves and surfaces, and shrunk categories: terms that bring a prior of their own."""
