"""What one request of a warp costs: sectors of global memory, or cycles of local or constant memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

SECTOR_BYTES, BANKS, WORD_BYTES = 32, 32, 4


def sectors(addresses: Sequence[int], width: int) -> list[int]:
    spans = (range(a // SECTOR_BYTES, (a + width - 1) // SECTOR_BYTES + 1) for a in addresses)
    return sorted({sector for span in spans for sector in span})


def sector_cost(addresses: Sequence[int], width: int) -> tuple[int, int]:
    """The sectors that are moved, and the fewest that could hold the same bytes."""
    return len(sectors(addresses, width)), -(-len(set(addresses)) * width // SECTOR_BYTES)


def constant_cost(addresses: Sequence[int], width: int) -> tuple[int, int]:
    """Constant memory gives one address a cycle, to all who ask for it."""
    return len(set(addresses)), 1


def bank_loads(addresses: Sequence[int], width: int) -> list[Counter[int]]:
    """The words that each bank is asked for. They give 128 bytes at once, so wide accesses go in several parts."""
    together = max(BANKS * WORD_BYTES // max(width, WORD_BYTES), 1)
    parts = []
    for start in range(0, len(addresses), together):
        served = addresses[start : start + together]
        words = {a // WORD_BYTES + n for a in served for n in range(max(width // WORD_BYTES, 1))}
        parts.append(Counter(word % BANKS for word in words))
    return parts


def bank_cost(addresses: Sequence[int], width: int) -> tuple[int, int]:
    """The cycles that are taken, and those that would be with no conflict."""
    parts = bank_loads(addresses, width)
    return sum(max(part.values()) for part in parts), len(parts)


def cost(scope: str, addresses: Sequence[int], width: int) -> tuple[int, int]:
    return {"local": bank_cost, "constant": constant_cost}.get(scope, sector_cost)(addresses, width)
