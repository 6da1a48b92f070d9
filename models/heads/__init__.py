"""Detection heads. Each owns the layout of its outputs."""
