"""The paper's three tables and its figure, for every method of the library."""
