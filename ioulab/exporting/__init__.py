"""export.py: writing a checkpoint for other runtimes, and checking what was written."""
