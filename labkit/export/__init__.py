"""Takes a kernel out of labkit."""
