"""Detection maths, with no I/O."""
