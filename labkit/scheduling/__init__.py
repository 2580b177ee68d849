"""The plan, and the rules that it must keep."""
