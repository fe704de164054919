"""The command line: one thin file per command. JAX is imported only when a command runs."""
