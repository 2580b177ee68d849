import re

import labkit as lk
from labkit.course.puzzles import PUZZLES


def says_there_are_ten(reader):
    """Ten puzzles in OpenCL C, from a map to a tiled product. Replace `// your code`, and run the cell."""
    assert len(PUZZLES) == 10
    for name in PUZZLES:
        assert reader.cell(f"%%exercise {name}") == f"%%exercise {name}\n{lk.exercise(name).start}"


def says_a_teacher_sets_conditions(reader):
    """A condition is a ready-made one with its limit, or your own words with a function of the answer."""
    assert reader.rerun("%%exercise swap") and not reader.swap.check(reader.swap.start)
    with_remainder = reader.source.replace("x[i]", "x[i + 1 - i % 2 * 2]")
    assert "Do without %" in reader.swap.check(with_remainder).message


def try_no_guard(reader):
    """In Brighten, write `y[i] = min(x[i] + 100, 255);` and nothing else. It is right for 8 pixels. The picture
    shows what happens with 13.
    """
    verdict = reader.change("// your code", "y[i] = min(x[i] + 100, 255);", beside="%%exercise brighten")
    assert re.match(r"With n = 13: Out of bounds.*\nline 4: y\[i\]", verdict.message)
    assert "Work-item 15 writes y[15] on line 4" in verdict._repr_html_()


def try_one_work_item(reader):
    """In Mirror, let one work-item do it all: `if (i == 0) for (int k = 0; k < n; k++) y[k] = x[n - 1 - k];`. The
    results are right, and the budget is not kept.
    """
    alone = "if (i == 0) for (int k = 0; k < n; k++) y[k] = x[n - 1 - k];"
    verdict = reader.change("// your code", alone, beside="%%exercise mirror")
    assert not verdict and re.match("The results are right.*the budget is 1", verdict.message)


def try_no_atomic(reader):
    """In Tally, write `if (i < n) y[x[i]] += 1;`. A CPU may well count correctly, but the verdict names two
    work-items that race.
    """
    verdict = reader.change("// your code", "if (i < n) y[x[i]] += 1;", beside="%%exercise tally")
    assert "A race" in verdict.message and len(set(re.findall(r"ork-item (\d+)", verdict.message))) == 2
