"""train.py --evolve: a search for hyperparameters."""
