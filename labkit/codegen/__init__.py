"""Lowering passes and emitters: from the loop IR to a `Program`."""
