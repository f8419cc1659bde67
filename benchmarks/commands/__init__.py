"""One module for each subcommand, with `add_arguments(parser)` and `run_command(options)`.

A measurement yields (table name, rows) pairs, whose columns `benchmarks.schema` defines.
"""
