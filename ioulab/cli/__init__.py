"""The command line: the only code that prints errors and exits."""
