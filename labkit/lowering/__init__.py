"""From a plan to a loop nest, and from that to IR that an emitter can print."""
