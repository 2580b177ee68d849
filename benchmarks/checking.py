"""What the check costs on large problems: the wait for a first verdict, and the notebook's memory."""

from __future__ import annotations

import resource
import time
from typing import Any

from common import default_device, header, row

import labkit as lk


def first_verdict(x: Any) -> tuple[float, Any]:
    started = time.perf_counter()
    panel = lk.lab(x)
    while panel.measurement is None:
        time.sleep(0.002)
    seconds = time.perf_counter() - started
    return seconds, panel.wait()  # numpy's time comes after the verdict


def n_body(n: int) -> Any:
    at, mass, j = lk.tensor("at", (n, 3)), lk.tensor("mass", n), lk.axis("j", n)

    def pull(i: Any, d: Any) -> Any:
        square = sum((at[j, c] - at[i, c]) ** 2 for c in range(3)) + 0.01
        return lk.sum(mass[j] * (at[j, d] - at[i, d]) / (square * lk.sqrt(square)), j)

    return lk.compute("pull", (n, 3), pull)


def box_filter(n: int, width: int) -> Any:
    x, w = lk.tensor("x", (n + width - 1, n + width - 1)), lk.tensor("w", (width, width))
    r, c = lk.axis("r", width), lk.axis("c", width)
    return lk.compute("y", (n, n), lambda i, j: lk.sum(x[i + r, j + c] * w[r, c], r, c))


def main() -> None:
    default_device()
    header("lk.lab of", "First verdict, s", "Status", "Peak memory so far, MiB")
    for name, x in (("n-body, 65,536", n_body(65536)), ("a 9 x 9 filter, 4096²", box_filter(4096, 9))):
        seconds, verdict = first_verdict(x)
        row(name, seconds, verdict.status, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024)


if __name__ == "__main__":
    main()
