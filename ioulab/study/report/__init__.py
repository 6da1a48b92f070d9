"""What a study found, and the tables, charts and page that show it."""
