"""Sessions that measure settings, the store that remembers them, and a device's ceilings."""
