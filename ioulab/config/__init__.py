"""What users set: hyp files, and the options of each command."""
