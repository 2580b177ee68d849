"""Options, includes and positions in hand-written OpenCL."""

import hashlib
import re

import numpy as np
import pytest

import labkit as lk
from labkit.backends.opencl.build_log import with_own_lines
from labkit.runtime.devices import pick

TABLE = "__constant int table[] = TABLE; __kernel void k(__global int *y) { y[0] = table[1] + MORE; }"


def problem(source, **options):
    return lk.opencl(source, {"y": np.zeros(1, "int32")}, 1, **options)


def value(source, **options):
    return lk.build(problem(source, **options))()[0]


@pytest.mark.parametrize(
    "options",
    [
        '-D TABLE="{3, 6}" -DMORE',
        "-DMORE=1 '-DTABLE={3, 6}'",
        ['-D TABLE="{3, 6}"', "-D MORE=1"],
        ["-DTABLE={3, 6}", "-DMORE"],
        ["-DTABLE='{3, 6}'", "-DMORE"],
        ["-D", "TABLE={3, 6}", "-D", "MORE=1"],
        ['-DTABLE="{3, 6}" -DMORE=1 -cl-mad-enable'],
        ["-DTABLE={-3, -1 + 7}", "-DMORE=('b' - 'a')"],
        ["-DTABLE={3, 6}", r"-DMORE=(sizeof(\"a b\") - 3)"],
        r'-DTABLE={3,6} -DMORE="(sizeof(\"//b\") - 3)"',
        ["-DTABLE=PAIR(3)", "-DPAIR(a)={a, 2 * a}", "-DMORE=0", "-DMORE=1"],
    ],
)
def test_a_macro_in_the_options_may_hold_spaces_and_quotes(options):
    assert value(TABLE, options=options) == 7


@pytest.mark.parametrize("options", ['-DA="1', "-DA={3, 6}", "-D", "-D1A=2", ["-DA=1\n#define y 0"], [3], 3])
def test_options_that_cannot_be_read_are_refused(options):
    with pytest.raises(lk.LabkitError):
        problem(TABLE, options=options)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("-D A=1 -I /x -w", ["-D", "A=1", "-w"]),
        (["-DA=1 -DB", "-I/a b", "-I", "c"], ["-DA=1", "-DB"]),
        ((), []),
    ],
)
def test_the_store_knows_a_kernel_by_its_name_options_and_text(options, words):
    digest = hashlib.sha256(f"k {words} {TABLE}".encode()).hexdigest()
    assert problem(TABLE, options=options).identity(pick()._target) == digest


@pytest.fixture
def headers(tmp_path):
    folder = tmp_path / "my headers"
    folder.mkdir()
    (folder / "one.h").write_text("#pragma once\nint number(void) { return 1; }\n")
    (folder / "two.h").write_text("#define INNER <deep.h>\n#include INNER\n")
    (folder / "deep.h").write_text("int number(void) { return 2; }\n")
    return folder


@pytest.mark.parametrize(
    ("head", "options", "knobs", "number"),
    [
        ('#define HEADER "one.h"\n#include HEADER // which?', [], {}, 1),
        ("#include HEADER", [r"-DHEADER=\"two.h\""], {}, 2),
        ("#include HEADER", ['-DHEADER="one.h"'], {}, 1),
        ('#define HEADER "one.h"\n#include HEADER', [], {"HEADER": ['"two.h"']}, 2),
        ("#define Q(x) #x\n#define H(x) Q(x.h)\n#include H(WHICH)", [], {"WHICH": ["two"]}, 2),
        ('#if N == 1\n#define H "one.h"\n#else\n#define H "two.h"\n#endif\n#include H', [], {"N": [1]}, 1),
        ('#if 0\n#include "one.h"\n#include NOTHING\n#endif\n#include "one.h"\n#include "one.h"', [], {}, 1),
        ('#define S "/*"\n/* a\n*/ #include "one.h" /* b\n#include "two.h"\n*/', [], {}, 1),
        ('#define N 1 + \\\n  1\n#if N == 5\n#include "one.h"\n#endif', [], {"N": [5]}, 1),
    ],
)
def test_an_included_header_becomes_part_of_the_source(headers, head, options, knobs, number):
    source = head + "\n__kernel void k(__global int *y) { y[0] = number(); }"
    kernel = lk.build(problem(source, options=[f"-I{headers}", *options], knobs=knobs))
    for header in headers.iterdir():
        header.unlink()
    assert kernel()[0] == number and f"return {number};" in kernel.source


@pytest.mark.parametrize("option", ['-I "{}"', "-I'{}'", ["-I", "{}"], ["-I {}"], ['-w -I "{}"']])
def test_an_include_folder_may_hold_spaces(headers, option):
    options = option.format(headers) if isinstance(option, str) else [part.format(headers) for part in option]
    assert "return 1;" in lk.source(problem('#include "one.h"', options=options))


@pytest.fixture
def faulty(tmp_path):
    (tmp_path / "long.h").write_text("\n" * 30 + "int first(void) { return oops_a; }\n")
    (tmp_path / "unused.h").write_text("\n" * 9)
    (tmp_path / "bad.cl").write_text(
        '#include "long.h"\n#if 0\n#include "unused.h"\n#endif\n__kernel void k(__global int *y) { *y = oops_b; }'
    )
    return lk.build(problem(tmp_path / "bad.cl", knobs={"A": [1]}, options="-DB=2"))


def test_errors_name_their_own_lines_after_a_header_that_is_switched_off(faulty):
    with pytest.raises(lk.LabkitError, match=r"(?s)long\.h:31:.*oops_a.*bad\.cl:5:.*oops_b"):
        faulty()


def test_errors_name_their_own_lines_where_the_driver_ignores_line_directives(faulty):
    log = [
        f"<kernel>:{number}:25: error: use of undeclared identifier '{found[0]}'"
        for number, line in enumerate(faulty.source.split("\n"), 1)
        if (found := re.search(r"oops_\w", line))
    ]
    log += ["cl_kernel.h:40:2: note: candidate function", "bad.cl:7:1: note: already the user's line"]
    places = [line.split(": ")[0] for line in with_own_lines("\n".join(log), faulty.source).split("\n")]
    assert places == ["long.h:31:25", "bad.cl:5:25", "cl_kernel.h:40:2", "bad.cl:7:1"]
