"""Schedule steps, their legality, and the loop nest that they describe."""
