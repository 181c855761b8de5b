"""`hotloop bench model`: a user's PyTorch model on each of our routes and on its peers. See docs/benchmarking.md.

`command` has the options. `files` or `hub` makes a `workload`, on which `racing` checks and times the `contenders`, and
`nodes` then times our back end by node. `reports` shows both. All but `command` and `reports` need PyTorch.
"""
