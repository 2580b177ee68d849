"""The search over settings, and the pools of workers that measure them."""
