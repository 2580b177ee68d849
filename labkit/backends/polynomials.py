"""The approximations behind the functions that a language lacks, or that a driver is slow at."""

import math
from collections.abc import Sequence

# Coefficients run from the constant term up.

# erf(x) is x P(x²) / Q(x²), to 2.5e-8 of itself, for x² up to `ERF_REACH`. Beyond, it rounds to 1 in float32.
# Fitted by least squares, reweighted until the largest relative errors were level.
ERF_REACH = 16.0
ERF_ABOVE = (1.1283791, 0.1935459, 0.05310186, 0.0038833818, 0.00028456718, 1.9867812e-06)
ERF_BELOW = (1.0, 0.50485814, 0.11535035, 0.015207325, 0.0011855812, 3.7420232e-05)

# Taylor's series of expm1(x) / x, for |x| up to 1/2; and of atanh(t/2) / (t/2) in t², for |t| up to 2/3.
EXPM1 = tuple(1 / math.factorial(n) for n in range(1, 9))
ATANH = tuple(0.25**n / (2 * n + 1) for n in range(7))


def horner(total: str, x: str, coefficients: Sequence[float], step: str = "{} * {} + {}") -> str:
    """Statements that turn the variable `total`, which starts as the last coefficient, into the polynomial."""
    return "\n    ".join(f"{total} = {step.format(total, x, literal(c))};" for c in coefficients[-2::-1])


def literal(value: float) -> str:
    """A float32, as both languages spell it."""
    return f"{float(f'{value:.9g}')}f"
