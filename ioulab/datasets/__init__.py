"""Reading datasets into one in-memory form. Start at `loading`; `sources` lists the label formats."""
