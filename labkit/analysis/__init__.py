"""Counts, access patterns and advice, worked out from the IR."""
