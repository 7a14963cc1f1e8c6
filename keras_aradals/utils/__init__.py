"""General utilities: argument validation, atomic files, messages and progress bars."""
