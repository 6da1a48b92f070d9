"""Reading and writing checkpoints, and the metadata that a model carries."""
