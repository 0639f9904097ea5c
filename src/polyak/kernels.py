"""Kernels, for convex models that are not linear: `polyak.fit(X, y, kernel=Matern(smoothness=2.5))`."""

from polyak.features.kernels.functions import KERNELS, RBF, Custom, Kernel, Laplacian, Linear, Matern, Polynomial

__all__ = ["KERNELS", "RBF", "Custom", "Kernel", "Laplacian", "Linear", "Matern", "Polynomial"]
