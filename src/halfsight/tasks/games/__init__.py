"""Small benchmark games whose optimal return is known."""
