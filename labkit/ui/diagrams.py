"""Pictures of tiles and of a warp's addresses, as HTML with inline SVG. They take their ink from the page."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from html import escape
from itertools import groupby

from labkit.analysis.accesses import Access
from labkit.analysis.tiles import ACCESS, GROUP, ITEM, Footprint
from labkit.analysis.warps import BANKS, SECTOR_BYTES, bank_loads, sectors
from labkit.errors import counted

_BLUE, _AMBER, _RED, _EMPTY = "#2f8fdd", "#f0a020", "#e5534b", "#85858522"
_FILLS = {0: _EMPTY, GROUP: "#86bdea", ITEM: _AMBER, ACCESS: _RED}
_LEVELS = {GROUP: "the group", ITEM: "its first work-item", ACCESS: "that item's first access"}
_WIDTH, _HEIGHT = 304, 170  # pixels for the cells of the two widest tiles, and of the tallest
_SMALLEST_CELL, _LARGEST_CELL = 5, 14
_BREAK, _DIGIT, _LINE, _MAP = 12, 6.4, 13, 26  # pixels: for what is left out, of text, and of a whole tensor
_SECTOR, _SECTORS_ACROSS, _BANK = 32, 8, 11


def _rect(x: float, y: float, width: float, height: float, fill: str, more: str = "") -> str:
    return f'<rect x="{x:g}" y="{y:g}" width="{width:g}" height="{height:g}" fill="{fill}"{more}/>'


def _text(x: float, y: float, text: object, anchor: str = "start") -> str:
    return f'<text x="{x:g}" y="{y:g}" text-anchor="{anchor}" fill="currentColor">{escape(str(text))}</text>'


def _svg(width: float, height: float, label: str, parts: Iterable[str]) -> str:
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:g}" height="{height:g}" role="img" '
        f'aria-label="{escape(label)}" font-size="10" style="display:block;flex:none;overflow:visible">'
        f"{''.join(parts)}</svg>"
    )


def _swatch(fill: str) -> str:
    box = "display:inline-block;width:9px;height:9px;margin-right:4px;border:1px solid #85858588"
    return f'<span style="{box};background:{fill}"></span>'


def _figure(title: str, lines: Iterable[str], picture: str, beside: str = "") -> str:
    """`title` and `lines` are HTML."""
    words = "".join(f"<div>{line}</div>" for line in (title, *lines))
    head = f'<div style="display:flex;gap:8px;align-items:flex-start"><div>{words}</div>{beside}</div>'
    return f'<div style="max-width:100%">{head}<div style="margin-top:3px">{picture}</div></div>'


def _page(key: dict[str, str], figures: Iterable[str]) -> str:
    keys = (f'<span style="white-space:nowrap">{_swatch(fill)}{text}</span>' for text, fill in key.items())
    return (
        '<div style="font-size:11px;line-height:1.35">'
        f'<div style="display:flex;flex-wrap:wrap;gap:0 12px;margin-bottom:6px">{"".join(keys)}</div>'
        f'<div style="display:flex;flex-wrap:wrap;gap:10px 12px">{"".join(figures)}</div></div>'
    )


# Tiles


def _slices(tile: Footprint, level: int) -> str:
    """As in numpy."""
    spans = tile.ranges[level][: len(tile.shape)]
    indices = ", ".join(f"{span.start}:{span.stop}" if len(span) > 1 else str(span.start) for span in spans)
    return f"{'' if level in tile.whole else 'within '}[{indices}]"


def _places(indices: Sequence[int], step: int, cell: int) -> list[float]:
    """Where each row or column starts, with a break where some are left out."""
    breaks = [n for n in range(1, len(indices)) if indices[n] - indices[n - 1] > step]
    return [n * cell + _BREAK * sum(n >= at for at in breaks) for n in range(len(indices))]


def _ticks(wanted: Iterable[int], indices: Sequence[int], places: Sequence[float], room: float) -> list[int]:
    """The positions of those indices whose labels fit, the earlier first."""
    position, kept = {index: n for n, index in enumerate(indices)}, list[int]()
    for n in (position[index] for index in wanted if index in position):
        if all(abs(places[n] - places[other]) >= room for other in kept):
            kept.append(n)
    return kept


def _grid(tile: Footprint, cell: int) -> str:
    folded = len(tile.axes) == 1
    xs, ys = _places(tile.columns, 1, cell), _places(tile.rows, len(tile.columns) if folded else 1, cell)
    left, top = round(_DIGIT * len(str(tile.rows[-1]))) + 4, _LINE
    parts = []
    for y, row in zip(ys, tile.cells.tolist(), strict=True):
        # Neighbours of one colour are one rectangle, which the grid then divides.
        for (level, _), run in groupby(range(len(xs)), lambda n: (row[n], xs[n] - n * cell)):  # noqa: B023
            own = list(run)
            if level >= 0:
                parts.append(_rect(left + xs[own[0]], top + y, len(own) * cell, cell, _FILLS[level]))
    lines = []
    for across in _unbroken(xs, cell):
        for down in _unbroken(ys, cell):
            x, y = left + across[0], top + down[0]
            lines += [f"M{x + n * cell + 0.5:g} {y:g}v{len(down) * cell}" for n in range(len(across) + 1)]
            lines += [f"M{x:g} {y + n * cell + 0.5:g}h{len(across) * cell}" for n in range(len(down) + 1)]
    parts.append(f'<path d="{"".join(lines)}" stroke="#666" stroke-opacity="0.55" fill="none"/>')
    width, height = left + xs[-1] + cell + 1, top + ys[-1] + cell + 1
    parts += [
        _text(left + run[0] - _BREAK / 2, (top + height) / 2 + 3, "⋯", "middle")
        for run in _unbroken(xs, cell)[1:]
    ]
    parts += [_text((left + width) / 2, top + run[0] - 2, "⋮", "middle") for run in _unbroken(ys, cell)[1:]]
    spans = [tile.ranges[GROUP][axis] for axis in tile.axes]
    rows = (
        [*tile.rows[:: len(tile.rows) - 1 or 1], *tile.rows[::4]]
        if folded
        else _landmarks(spans[0], tile.rows)
    )
    columns = _landmarks(range(len(tile.columns)) if folded else spans[1], tile.columns)
    for n in _ticks(rows, tile.rows, ys, 11):
        parts.append(_text(left - 3, top + ys[n] + cell / 2 + 4, tile.rows[n], "end"))
    for n in _ticks(columns, tile.columns, xs, _DIGIT * (len(str(tile.columns[-1])) + folded) + 6):
        parts.append(_text(left + xs[n] + cell / 2, top - 3, f"{'+' * folded}{tile.columns[n]}", "middle"))
    touched = "; ".join(f"{_LEVELS[level]} touches {_slices(tile, level)}" for level in tile.ranges)
    return _svg(width, height, f"{tile.name}: {touched}", parts)


def _landmarks(span: range, shown: Sequence[int]) -> list[int]:
    return [span[0], span[-1], *(index for index in shown if index % 8 == 0 and index in span)]


def _unbroken(places: Sequence[float], cell: int) -> list[list[float]]:
    runs = groupby(enumerate(places), lambda pair: pair[1] - pair[0] * cell)
    return [[place for _, place in run] for _, run in runs]


def _whereabouts(tile: Footprint) -> str:
    """The whole tensor, with the group's tile in it."""
    axes = [(tile.shape[axis], tile.ranges[GROUP][axis]) for axis in tile.axes if tile.shape]
    (height, down), (width, across) = [(1, range(1)), (1, range(1)), *axes][-2:]
    longest = max(height, width, 1)
    box = [max(_MAP * n / longest, 6) for n in (width, height)]
    sizes = [
        max(side * len(span) / n, 2)
        for side, span, n in zip(box, (across, down), (width, height), strict=True)
    ]
    x = min(box[0] * across.start / width, box[0] - sizes[0])
    y = min(box[1] * down.start / height, box[1] - sizes[1])
    parts = [
        _rect(0, 0, box[0], box[1], _EMPTY, ' stroke="#85858588"'),
        _rect(x, y, sizes[0], sizes[1], _BLUE),
    ]
    return _svg(box[0], box[1], f"Where the tile lies in {tile.name}", parts)


def _tile(tile: Footprint, cell: int) -> str:
    shape = " × ".join(f"{n:,}" for n in tile.shape) or "one element"
    title = f"{' and '.join(tile.kinds)} <b>{escape(tile.name)}</b> ({shape})"
    # A level that adds nothing to the next is hidden by it in the picture too.
    words = {_slices(tile, level): level for level in tile.ranges if tile.shape}
    named = [
        f'<span style="white-space:nowrap">{_swatch(_FILLS[level])}{text}</span>'
        for text, level in words.items()
    ]
    size = " × ".join(f"{len(span):,}" for span in tile.ranges.get(GROUP, ()) if len(span) > 1)
    lines = [f"{named[0]}{f', {size}' * ('×' in size)}", *named[1:]] if named else []
    if tile.scattered:
        lines.append("Data decides which other elements." if tile.ranges else "Data decides which elements.")
    if not tile.ranges:
        return _figure(title, lines, "")
    if sum(len(span) > 1 for span in tile.ranges[GROUP]) > 2:
        lines.append(f"Seen along axes {tile.axes[0]} and {tile.axes[1]}.")
    return _figure(title, lines, _grid(tile, cell), _whereabouts(tile))


def tiles(found: Sequence[Footprint]) -> str:
    """Every cell is one element, and has the same size in each tensor."""
    drawn = [tile for tile in found if tile.ranges]
    down = max((len(tile.rows) for tile in drawn), default=1)
    widths = sorted(len(tile.columns) for tile in drawn)
    side_by_side = _WIDTH // max(sum(widths[-2 if any(tile.axes[1:] for tile in drawn) else -1 :]), 1)
    cell = max(min(side_by_side, _HEIGHT // down, _LARGEST_CELL), _SMALLEST_CELL)
    if side_by_side == _SMALLEST_CELL - 1:  # that is worth a pixel, since sizes are then easy to compare
        cell = side_by_side
    key = {text: _FILLS[level] for level, text in _LEVELS.items()}
    return _page(key, (_tile(tile, cell) for tile in found))


# Addresses


def _sectors(access: Access, label: str) -> str:
    """A box for each sector that is moved, a pixel to a byte. Under it is the first work-item that lands there."""
    moved, parts = sectors(access.addresses, access.width), []
    pitch, row = _SECTOR + _BREAK, 12 + _LINE + 2
    x = y = width = 0.0
    for n, sector in enumerate(moved):
        if n and x + pitch > _SECTORS_ACROSS * pitch:
            x, y = 0, y + row
        elif n and sector > moved[n - 1] + 1:
            parts.append(_text(x + _BREAK / 2, y + 10, "⋯", "middle"))
            x += _BREAK
        start = sector * SECTOR_BYTES
        inside = [a for a in access.addresses if start - access.width < a < start + SECTOR_BYTES]
        parts.append(_rect(x, y, _SECTOR, 12, f"{_RED}44"))
        for address in dict.fromkeys(inside):
            first, stop = max(address - start, 0), min(address - start + access.width, SECTOR_BYTES)
            parts.append(_rect(x + first, y, stop - first, 12, _BLUE))
        parts.append(_rect(x + 0.5, y + 0.5, _SECTOR, 12, "none", ' stroke="currentColor" class="sector"'))
        parts.append(_text(x + 1, y + 23, access.addresses.index(inside[0])))
        x += _SECTOR
        width = max(width, x + 1)
    return _svg(width, y + row - 2, label, parts)


def _banks(access: Access, label: str) -> str:
    """A column for each bank, with a cell for each word that it must give: one a cycle."""
    loads = max(bank_loads(access.addresses, access.width), key=lambda part: max(part.values()))
    ways = max(loads.values())
    cell = max(min(64 // ways, _BANK), 3)
    height, parts = ways * cell, []
    for bank in range(BANKS):
        parts.append(_rect(bank * _BANK, 0, _BANK - 1, height - 1, _EMPTY))
        for n in range(loads[bank]):
            parts.append(
                _rect(bank * _BANK, height - (n + 1) * cell, _BANK - 1, cell - 1, _RED if n else _BLUE)
            )
    parts += [_text(bank * _BANK, height + 10, bank or "bank 0") for bank in (0, 8, 16, 24, 31)]
    return _svg(BANKS * _BANK + 2, height + _LINE, label, parts)


def _request(access: Access) -> str:
    title = f"{access.kind} <b>{escape(access.name)}</b>"
    if not access.addresses:
        return _figure(f"{title}: data decides where each work-item lands", [], "")
    local = access.scope == "local"
    cost = counted(access.transactions, "cycle" if local else "sector")
    cost += f", where {access.ideal} would do" if access.waste > 1 else ", with no conflict" * local
    if access.kind == "update" and access.meetings > 1:
        cost = f"{access.meetings} atomics on one element take turns"
    places = len(set(access.addresses))
    shared = f"at {places} addresses " * (places < len(access.addresses))
    apart = f"{shared}{access.gap:,} B apart" if access.gap else "at one address"
    pattern = f"{counted(len(access.addresses), 'work-item')}, {access.width} B each"
    pattern += f", {apart}" * (len(access.addresses) > 1)
    picture = (_banks if local else _sectors)(access, f"{access.kind} {access.name}: {cost}")
    return _figure(f"{title}: {cost}", [pattern], picture)


def addresses(accesses: Sequence[Access]) -> str:
    """One request by one warp, for each access. Images and constants have caches of their own, and are left out."""
    shown = [access for access in accesses if access.scope in ("global", "local")]
    key = {"asked for": _BLUE}
    if any(access.scope == "global" for access in shown):
        key["moved for nothing"] = f"{_RED}44"
    if any(access.scope == "local" for access in shown):
        key["waits for its bank"] = _RED
    note = "<div>A box is a sector of 32 B, over the first work-item that lands in it.</div>"
    return _page(key, [*map(_request, shown), note * ("moved for nothing" in key)]) if shown else ""
