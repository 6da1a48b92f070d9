"""Reading, letterboxing and drawing images."""
