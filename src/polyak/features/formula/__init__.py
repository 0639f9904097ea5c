"""Formulas: what they say, how they are parsed, and the functions that they may call."""
