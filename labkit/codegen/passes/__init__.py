"""The lowering passes, one to a file. `labkit.codegen.lower` lists them in order."""
