"""Compiled parts: rows, losses and update rules, each written once and joined at compile time."""
