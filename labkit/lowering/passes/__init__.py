"""The lowering passes, one to a file. `labkit.compiler` lists them in order."""
