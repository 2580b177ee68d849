"""What a driver made of a source: getting it from the driver, reading it, and finding its hottest loop."""
