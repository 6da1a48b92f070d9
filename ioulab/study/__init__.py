"""compare.py and --evolve: many runs under one set of conditions."""
