"""One module per command, named after it.

Each has a docstring (its help), `configure(parser)` and `run(args) -> int`. All are imported to build
`--help`, so they import anything heavy inside `run`.
"""
