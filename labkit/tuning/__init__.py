"""The results store, measuring with it, and the search."""
