"""Algorithms stated as tensor expressions."""
