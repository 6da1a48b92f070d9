"""The options of each job. The command line's flags are generated from them; None means automatic."""
