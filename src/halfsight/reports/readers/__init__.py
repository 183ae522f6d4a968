"""One parser for each result format. Files are parsed as data and never executed."""
