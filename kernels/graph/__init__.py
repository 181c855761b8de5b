"""The graph compiler, which knows no framework. It joins the plans of hand-written kernels, and generates no loops.

`build` makes a graph (`ir`) of `nodes`; `fuse` rewrites it; `stages` cuts it; and `compile` plans and runs the stages,
with the memory that `layouts` chooses and the constants that `freezing` keeps, some in fewer bits (`narrowing`).
`recording` makes a graph of the calls that ordinary code makes on views, by the rules in `translation`, and plans it in
one piece.
"""
