"""Convex models on raw data of any size, by stochastic approximation."""
