"""The default method.

`routes` chooses by the problem's shape, and `refine` changes course if that proves slow. Most routes end in a
`descent`, whose steps come from a `guide`: `newton` for narrow problems and `diagonal` for wide ones.
"""
