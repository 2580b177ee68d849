"""Devices, launching, the worker process, timing and checking."""
