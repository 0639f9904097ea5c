"""Kernel models: their sizes, their settings and their fit."""
