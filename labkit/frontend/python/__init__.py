"""Algorithms stated as Python function objects."""
