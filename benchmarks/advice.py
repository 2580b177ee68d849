"""Whether the advice is true: pairs of schedules that differ in one cause, timed on a GPU.

A pair counts if the slow one really is slower, and the first finding names the cause. Then, on any device,
the steps that are advised for plain schedules are applied and timed.
"""

from __future__ import annotations

from typing import Any

from common import default_device, header, row

import labkit as lk


def rows_or_columns(out: Any, across: str) -> Any:
    down = "ij".replace(across, "")
    s = lk.schedule(out).split(across, 32).split(down, 8)
    return s.bind(
        {f"{across}o": "group.x", f"{down}o": "group.y", f"{across}i": "local.x", f"{down}i": "local.y"}
    )


def transpose(pad: int | None, tile: int = 32) -> Any:
    s = (
        lk.schedule(lk.ops.permute(lk.tensor("x", (4096, 4096))))
        .split("i", tile)
        .split("j", tile)
        .split("ii", 4, into=("turn", "y"))
    )
    s = (
        s.reorder("io", "jo", "turn", "y", "ji")
        .bind(io="group.y", jo="group.x", y="local.y", ji="local.x")
        .unroll("turn")
    )
    return s if pad is None else s.cache_read("x", "local", at="jo").pad_cache("x", pad)


def staged_sum(pad: int) -> Any:
    s = lk.schedule(lk.ops.sum(lk.tensor("x", (65536, 256)), 1)).split("i", 128).split("k", 32).unroll("ki")
    return s.bind(io="group.x", ii="local.x").cache_read("x", "local", at="ko").pad_cache("x", pad)


def blocks(rows: int, registers: int = 0) -> Any:
    C = lk.ops.matmul(lk.tensor("A", (4096, 128)), lk.tensor("B", (128, 4096)))
    s = (
        lk.schedule(C)
        .split("i", rows)
        .split("j", 256)
        .split("ji", 128, into=("block", "ji"))
        .split("ji", 4, into=("x", "lane"))
    )
    s = (
        s.split("io", 4, into=("io", "y"))
        .reorder("io", "jo", "y", "x", "k", "ii", "block", "lane")
        .unroll("ii", "block")
        .vectorize("lane")
    )
    return s.bind(io="group.y", jo="group.x", y="local.y", x="local.x").limit_registers(registers)


def stream(dtype: str, width: int, groups: int | None = None) -> Any:
    x = lk.tensor("x", 1 << 24, dtype)
    s = (
        lk.schedule(lk.compute("y", x.shape, lambda i: x[i] + 1))
        .split("i", width, into=("i", "lane"))
        .split("i", 256, into=("i", "item"))
    )
    s = s.split("i", groups, into=("turn", "i")) if groups else s
    return s.bind(i="group.x", item="local.x").vectorize("lane")


def plain_schedules() -> dict[str, Any]:
    x, v, k = lk.tensor("x", (2048, 2048)), lk.tensor("v", 2048), lk.axis("k", 2048)
    w, a, b = lk.tensor("w", (3, 3)), lk.axis("a", 3), lk.axis("b", 3)
    outputs = {
        "matmul": lk.ops.matmul(lk.tensor("A", (512, 512)), lk.tensor("B", (512, 512))),
        "matrix times vector": lk.compute("y", 2048, lambda i: lk.sum(x[i, k] * v[k], k)),
        "transpose": lk.ops.permute(x),
        "row sum": lk.ops.sum(x, 1),
        "column sum": lk.ops.sum(x, 0),
        "whole sum": lk.ops.sum(x),
        "softmax": lk.ops.softmax(x),
        "3 x 3 filter": lk.compute("y", (2046, 2046), lambda i, j: lk.sum(x[i + a, j + b] * w[a, b], a, b)),
        "conv2d": lk.ops.conv2d(lk.tensor("x", (4, 32, 32, 32)), lk.tensor("w", (64, 32, 3, 3)), pad=1),
    }
    return {label: lk.schedule(output) for label, output in outputs.items()}


def advised_steps(device: Any) -> None:
    header("Kernel", "Cause", "Estimated slowdown", "Measured gain from the steps")
    gains = []
    for label, s in plain_schedules().items():
        before = lk.build(s).measure().seconds
        for found in (found for found in lk.explain(s, device).findings if found.steps):
            gains.append(before / lk.build(eval(f"s{found.steps}", {"s": s})).measure().seconds)
            row(label, found.cause, found.slowdown, gains[-1])
    print(
        f"\n{sum(gain > 1.1 for gain in gains)} of {len(gains)} gain over 1.1 times; the least is {min(gains):.2f}."
    )


def causes(device: Any) -> None:
    x = lk.tensor("x", (4096, 4096))
    scaled = lk.compute("y", x.shape, lambda i, j: x[i, j] * 2)
    total = lk.ops.sum(lk.tensor("x", (1024, 16384)), 1)
    shared = (
        lk.schedule(total)
        .split("k", 4, into=("k", "lane"))
        .split("k", 256)
        .reduce_across("ki")
        .vectorize("lane")
    )
    pairs = [
        (
            "coalescing",
            "scale, by columns or rows",
            rows_or_columns(scaled, "i"),
            rows_or_columns(scaled, "j"),
        ),
        ("coalescing", "transpose, direct or staged", transpose(None), transpose(1)),
        ("bank conflict", "transpose, 32 x 32 tile", transpose(0), transpose(1)),
        ("bank conflict", "transpose, 64 x 64 tile", transpose(0, 64), transpose(1, 64)),
        ("bank conflict", "row sum through a tile", staged_sum(0), staged_sum(1)),
        ("spills", "matmul, 64 x 8 or 16 x 8 results", blocks(64), blocks(16)),
        ("spills", "matmul, capped at 64 registers or not", blocks(16, 64), blocks(16)),
        ("too few groups", "stream, 16 groups or all", stream("float32", 4, 16), stream("float32", 4)),
        (
            "too few groups",
            "row sum, 8 groups or 1,024",
            shared.split("i", 128).bind(io="group.x"),
            shared.bind(i="group.x"),
        ),
        ("vector width", "uint8 stream, 1 or 16 lanes", stream("uint8", 1), stream("uint8", 16)),
        ("vector width", "float32 stream, 1 or 4 lanes", stream("float32", 1), stream("float32", 4)),
    ]
    header("Cause", "Pair", "Measured slowdown", "First finding", "Estimated slowdown")
    right = 0
    for cause, label, *schedules in pairs:
        slow, fast = (lk.build(s).measure() for s in schedules)
        first = next(iter(lk.explain(schedules[0], device).findings), None)
        right += bool(first and first.cause == cause and slow.seconds > 1.1 * fast.seconds)
        row(cause, label, slow.seconds / fast.seconds, first and first.cause, first and first.slowdown)
    print(f"\nThe advice names the cause in {right} of {len(pairs)}.")


def main() -> None:
    device = default_device()
    if device.kind == "gpu":
        causes(device)
    advised_steps(device)


if __name__ == "__main__":
    main()
