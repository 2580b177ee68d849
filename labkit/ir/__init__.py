"""The loop IR: nodes, index algebra and printing."""
