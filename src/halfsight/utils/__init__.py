"""Files, imports, processes, pytrees and the settings base class."""
