"""Reading datasets into one in-memory form."""
