"""A file for each way to draft. ``base.py`` has the interface, and ``choice.py`` picks one."""
