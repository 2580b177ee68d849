"""The buffer that probes write to: its layout, the OpenCL C that fills it, and how the host reads it.

Each traced work-item has a row of words: the fields below, each array's address and size, and three words for each
probe. Those are its count, where its records start, and how many passes in the middle it leaves out. A first run
has no room for records, and only counts. Its counts size the second's, so no probe waits for another.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from labkit.tracing.trace import AFTER_A_CUT, MISALIGNED, OUTSIDE, RECORD

_RECORD_WORDS = RECORD.itemsize // 4
_GROUP, _GRID, _ORDER, _FENCES, _CUT, _MOST_PASSES, _ARRAYS = 0, 6, 12, 13, 15, 16, 18

# Every function of the source takes these first.
PARAMETERS = "__global uint *_lk, uint2 _lk_at"
ASKED_OF_THE_GRID = ("group_id", "num_groups", "global_id", "global_size", "global_linear_id")

_COMMON = """
#define _LK_PARAMETERS %(parameters)s
#define _LK_WIDE(word) ((__global ulong *)(_lk + (word)))
#define _LK_ITEMS (get_local_size(0) * get_local_size(1) * get_local_size(2))
#define _LK_ITEM (get_local_id(0) + get_local_size(0) * (get_local_id(1) + get_local_size(1) * get_local_id(2)))
#define _LK_OWN_ROW _lk += (get_group_id(0) * _LK_ITEMS + _LK_ITEM) * %(words)d

size_t _lk_get_group_id(_LK_PARAMETERS, uint d) { return d < 3 ? _LK_WIDE(%(group)d)[d] : 0; }
size_t _lk_get_num_groups(_LK_PARAMETERS, uint d) { return d < 3 ? _LK_WIDE(%(grid)d)[d] : 1; }
size_t _lk_get_global_size(_LK_PARAMETERS, uint d) { return _lk_get_num_groups(_lk, _lk_at, d) * get_local_size(d); }
size_t _lk_get_global_id(_LK_PARAMETERS, uint d) {
    return _lk_get_group_id(_lk, _lk_at, d) * get_local_size(d) + get_local_id(d);
}
size_t _lk_get_global_linear_id(_LK_PARAMETERS) {
    size_t id = 0;
    for (int d = 2; d >= 0; d--) id = id * _lk_get_global_size(_lk, _lk_at, d) + _lk_get_global_id(_lk, _lk_at, d);
    return id;
}

void _lk_constants(_LK_PARAMETERS);
void _lk_place(_LK_PARAMETERS, uint array, size_t address, ulong size) {
    _LK_WIDE(%(arrays)d)[2 * array] = address;
    if (size) _LK_WIDE(%(arrays)d)[2 * array + 1] = size;
}

// A faulty pass always gets a record: the first one's, if it has none of its own.
__attribute__((noinline)) uint _lk_note(_LK_PARAMETERS, uint probe, long value, uint array, uint faults) {
    __global uint *own = _lk + %(probes)d + 3 * probe;
    const uint n = own[0]++, order = ++_lk[%(order)d], room = own[4] - own[1], head = (room + 1) / 2;
    const uint slot = n < head ? n : n - own[2];
    const bool has_slot = slot < room && (n < head || n >= head + own[2]);
    if (has_slot || (faults && room && !_lk[%(cut)d])) {
        __global uint *record = _lk + (own[1] + (has_slot ? slot : 0)) * (size_t)%(record)d;
        *(__global long *)record = value;
        record[2] = array | (faults | (_lk[%(cut)d] ? %(after_a_cut)d : 0)) << 16;
        record[3] = _lk_at.x;
        record[4] = _lk_at.y;
        record[5] = order;
        record[6] = _lk[%(fences)d];
        record[7] = _lk[%(fences)d + 1];
    }
    return n;
}

// A compiler may assume that a group agrees on the way to a barrier. It must not learn the outcome from that.
__attribute__((noinline)) int _lk_branch(_LK_PARAMETERS, uint probe, int outcome) {
    volatile int hidden = outcome;
    _lk_note(_lk, _lk_at, probe, outcome, 0, 0);
    return hidden;
}

__attribute__((noinline)) int _lk_loop(_LK_PARAMETERS, uint probe, int outcome) {
    volatile int hidden = outcome;
    if (_lk_note(_lk, _lk_at, probe, outcome, 0, 0) < _lk[%(most_passes)d] || !outcome) return hidden;
    if (!_lk[%(cut)d]) _lk[%(cut)d] = probe + 1;
    return 0;
}

uint _lk_fence(_LK_PARAMETERS, uint probe, uint flags) {
    _lk_note(_lk, _lk_at, probe, 0, 0, 0);
    _lk[%(fences)d] += (flags & CLK_LOCAL_MEM_FENCE) != 0;
    _lk[%(fences)d + 1] += (flags & CLK_GLOBAL_MEM_FENCE) != 0;
    return flags;
}

long _lk_index(_LK_PARAMETERS, uint probe, long extent, int clamped, long index) {
    if (index >= 0 && index < extent) return index;
    _lk_note(_lk, _lk_at, probe, index, 0, %(outside)d);
    return clamped ? 0 : index;
}

// Finds the nearest of some arrays, and gives the bytes to add to the address: a faulty one goes to the array's start.
__attribute__((noinline))
long _lk_touch(_LK_PARAMETERS, uint probe, uint first, uint last, long width, long alignment, size_t address) {
    long offset = 0, nearest = LONG_MAX;
    uint array = first;
    for (uint n = first; n <= last && nearest; n++) {
        const long from = address - _LK_WIDE(%(arrays)d)[2 * n], size = _LK_WIDE(%(arrays)d)[2 * n + 1];
        const long away = max(max(-from, from + width - size), 0L);
        if ((size || first == last) && away < nearest) offset = from, nearest = away, array = n;
    }
    const uint faults = nearest ? %(outside)d : offset & (alignment - 1) ? %(misaligned)d : 0;
    _lk_note(_lk, _lk_at, probe, offset, array, faults);
    return faults ? -offset : 0;
}

// A sampler allows any coordinates. Without one they must be inside.
__attribute__((noinline)) int4 _lk_texel(_LK_PARAMETERS, uint probe, int sampled, int4 size, int4 at) {
    const int4 inside = clamp(at, (int4)(0), size - 1);
    const uint faults = !sampled && any(at.xyz != inside.xyz) ? %(outside)d : 0;
    _lk_note(_lk, _lk_at, probe, (inside.z * (long)size.y + inside.y) * size.x + inside.x, 0, faults);
    return sampled ? at : inside;
}
"""

_FOR_A_SPACE = """
__%(space)s char *_lk_%(space)s(_LK_PARAMETERS, uint probe,
        uint first, uint last, long width, long alignment, long ahead, __%(space)s char *p) {
    return p + ahead + _lk_touch(_lk, _lk_at, probe, first, last, width, alignment, (size_t)p + ahead);
}
"""

# The group shares an asynchronous copy out, element by element, as a driver does.
_COPY = """
event_t _lk_copy_to_%(to)s(_LK_PARAMETERS, uint4 read, uint4 write, long width, __%(to)s char *to,
        __%(source)s char *from, size_t count, size_t stride, event_t event) {
    for (size_t n = _LK_ITEM; n < count; n += _LK_ITEMS) {
        _lk_at.x++;
        const long ahead = n * width * %(from_step)s;
        __%(source)s char *p = _lk_%(source)s(_lk, _lk_at, read.x, read.y, read.z, width, 1, ahead, from);
        __%(to)s char *q = _lk_%(to)s(_lk, _lk_at, write.x, write.y, write.z, width, 1, n * width * %(to_step)s, to);
        for (int byte = 0; byte < width; byte++) q[byte] = p[byte];
    }
    return event;
}
"""

# By the lanes of a coordinate: how it becomes four, and how it is taken back.
_COORDINATES = {"": ("(at, 0, 0, 0)", "x"), "2": ("(at, 0, 0)", "xy"), "4": ("(at)", "xyzw")}
_TEXELS = """
int%(lanes)s _lk_int%(lanes)s(_LK_PARAMETERS, uint probe, int sampled, int4 size, int%(lanes)s at) {
    return _lk_texel(_lk, _lk_at, probe, sampled, size, (int4)%(widened)s).%(narrowed)s;
}
float%(lanes)s _lk_float%(lanes)s(_LK_PARAMETERS, uint probe, int normalized, int4 size, float%(lanes)s at) {
    const float4 scaled = (float4)%(widened)s * (normalized ? convert_float4(size) : (float4)(1.0f));
    _lk_texel(_lk, _lk_at, probe, 1, size, convert_int4_sat(floor(scaled)));
    return at;
}
"""


@dataclass(frozen=True)
class Layout:
    arrays: int
    probes: int

    @property
    def _first_probe(self) -> int:
        return _ARRAYS + 4 * max(self.arrays, 1)

    @property
    def words(self) -> int:
        """Of a row. The probe after the last says where that one's records end."""
        return -(-(self._first_probe + 3 * (self.probes + 1)) // _RECORD_WORDS) * _RECORD_WORDS

    def source(self, copies: bool, images: bool) -> str:
        """The functions that probes call."""
        places = {
            "group": _GROUP,
            "grid": _GRID,
            "order": _ORDER,
            "fences": _FENCES,
            "cut": _CUT,
            "arrays": _ARRAYS,
        }
        places |= {
            "most_passes": _MOST_PASSES,
            "probes": self._first_probe,
            "words": self.words,
            "record": _RECORD_WORDS,
        }
        flags = {"outside": OUTSIDE, "misaligned": MISALIGNED, "after_a_cut": AFTER_A_CUT}
        parts = [_COMMON % {**places, **flags, "parameters": PARAMETERS}]
        parts += [_FOR_A_SPACE % {"space": space} for space in ("global", "constant", "local")]
        if copies:
            parts.append(_COPY % {"to": "local", "source": "global", "to_step": 1, "from_step": "stride"})
            parts.append(_COPY % {"to": "global", "source": "local", "to_step": "stride", "from_step": 1})
        for lanes, (widened, narrowed) in _COORDINATES.items() if images else ():
            parts.append(_TEXELS % {"lanes": lanes, "widened": widened, "narrowed": narrowed})
        return "".join(parts)

    def rows(
        self, groups: Any, grid: tuple[int, ...], items: int, sizes: Mapping[int, int], most_passes: int
    ) -> Any:
        """For a run that only counts. `sizes` are the bytes of the arrays that are arguments."""
        rows = np.zeros((len(groups) * items, self.words), np.uint32)
        wide = rows.view(np.uint64)
        wide[:, _GRID // 2 : _GRID // 2 + 3] = (*grid, 1, 1)[:3]
        wide[:, _GROUP // 2 : _GROUP // 2 + len(grid)] = groups.repeat(items, 0)
        for array, size in sizes.items():
            wide[:, _ARRAYS // 2 + 2 * array + 1] = size
        rows[:, _MOST_PASSES] = most_passes
        return rows

    def _words_of_probes(self, rows: Any, word: int, count: int) -> Any:
        return rows[:, self._first_probe + word :: 3][:, :count]

    def counts(self, rows: Any) -> Any:
        return self._words_of_probes(rows, 0, self.probes).copy()

    def cut(self, rows: Any) -> list[int]:
        """The probes of the loops that were stopped."""
        return [int(probe) - 1 for probe in np.unique(rows[:, _CUT]) if probe]

    def with_room(self, rows: Any, counts: Any, room: Any) -> Any:
        """The whole buffer for a run that records: `rows`, then `room` records for each work-item and probe."""
        ends = np.cumsum(room, dtype=np.int64).reshape(room.shape)
        starts = np.column_stack([ends[:, 0] - room[:, 0], ends])
        log = np.zeros(rows.size + int(ends[-1, -1]) * _RECORD_WORDS, np.uint32)
        own = log[: rows.size].reshape(rows.shape)
        own[:] = rows
        past_the_rows = np.arange(len(rows), 0, -1)[:, None] * (self.words // _RECORD_WORDS)
        self._words_of_probes(own, 1, self.probes + 1)[:] = starts + past_the_rows
        self._words_of_probes(own, 2, self.probes)[:] = counts - room
        return log
