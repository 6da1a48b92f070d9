"""What the HTML reports share: the frame of a page, its tables and its pictures."""
