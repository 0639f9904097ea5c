"""Ways to minimise a `Problem`.

`plan` chooses solvers from the problem's shape. Each iterative one yields its iterates to the one `driver`, which
decides when to stop. Most routes end in a `descent`, whose steps come from a model of the `curvature`: `newton` for
narrow problems and `diagonal` for wide ones.
"""
