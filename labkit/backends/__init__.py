"""The languages that labkit prints, and the drivers that run them."""
