"""Binding arguments, calling kernels, and the worker process that checks and times them."""
