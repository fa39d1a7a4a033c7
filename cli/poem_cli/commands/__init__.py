"""One module for each subcommand: a docstring (its help), `add_arguments(parser)` and `run(args)`."""
