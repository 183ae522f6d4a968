"""Result readers, statistics, and the tables, figures and HTML of a report."""
