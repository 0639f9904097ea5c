"""Solvers that work in a kernel's Hilbert space."""
