"""The plan, the steps that change it, and their legality."""
