"""Textbook kernels, as function objects in work-groups. Each gives its range, its body and its group."""

import numpy as np

import labkit as lk


def matmul(a, b, c, tile):
    def product(i, j):
        row, column = lk.local_id(0), lk.local_id(1)
        a_tile = lk.local((tile, tile), a.dtype)
        b_tile = lk.local((tile, tile), a.dtype)
        total = np.float32(0)
        for start in range(0, a.shape[1], tile):
            a_tile[row, column] = a[i, start + column]
            b_tile[row, column] = b[start + row, j]
            lk.barrier()
            for k in range(tile):
                total += a_tile[row, k] * b_tile[k, column]
            lk.barrier()
        c[i, j] = total

    return c.shape, product, (tile, tile)


def group_sum(values, x):
    """Every work-item gets the total."""
    t = lk.local_id()
    values[t] = x
    stride = len(values) // 2
    while stride > 0:
        lk.barrier()
        if t < stride:
            values[t] += values[t + stride]
        stride //= 2
    lk.barrier()
    return values[0]


def total(x, out, size=64):
    def add_up(i):
        own = group_sum(lk.local(size, x.dtype), x[i] if i < len(x) else 0)
        if lk.local_id() == 0:
            lk.atomic_add(out, 0, own)

    return -(-len(x) // size) * size, add_up, size


def bitonic(x, size=64):
    def sort(i):
        t = lk.local_id()
        keys = lk.local(size, x.dtype)
        keys[t] = x[i]
        run = 2
        while run <= size:
            step = run // 2
            while step > 0:
                lk.barrier()
                other = t ^ step
                if other > t and (keys[t] > keys[other]) == (t & run == 0):
                    keys[t], keys[other] = keys[other], keys[t]
                step //= 2
            run *= 2
        lk.barrier()
        x[i] = keys[t]

    return len(x), sort, size


def histogram(x, counts, size=32):
    def count(i):
        own = lk.local(len(counts), "int32")
        for k in range(lk.local_id(), len(counts), size):
            own[k] = 0
        lk.barrier()
        lk.atomic_add(own, x[i], 1)
        lk.barrier()
        for k in range(lk.local_id(), len(counts), size):
            lk.atomic_add(counts, k, own[k])

    return len(x), count, size


def compaction(x, out, count):
    def keep(i):
        if x[i] > 0:
            out[lk.atomic_add(count, 0, 1)] = x[i]

    return len(x), keep, None


def rotations(x, y, steps, size=32):
    """Two buffers, so that the next step is written between the halves of a barrier."""

    def rotate(i):
        t = lk.local_id()
        ring = lk.local((2, size), x.dtype)
        own = x[i]
        for step in range(steps):
            ring[step % 2, t] = own
            lk.arrive()
            own = own * 2
            lk.wait()
            own += ring[step % 2, (t + 1) % size]
        y[i] = own

    return len(x), rotate, size


def run(made, device=None, **options):
    shape, body, group = made
    return lk.parallel_for(shape, body, device, group=group, **options)
