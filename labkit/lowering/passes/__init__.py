"""The lowering passes, one to a file. `lowering/order.py` lists them in order."""
