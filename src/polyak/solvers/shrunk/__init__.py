"""Problems with shrunk categories that are too wide for a matrix: their curvature, and the choice of their ridges."""
