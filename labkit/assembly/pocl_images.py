"""PoCL's compiler crashes where a function that has line tables calls an image function, so each gets a go-between."""

from __future__ import annotations

from collections.abc import Iterator

_CHANNELS = {"channel_data_type": "int", "channel_order": "int"}
_PLANE = {"width": "int", "height": "int", **_CHANNELS}
# For each type: the lanes of a coordinate; and what can be asked of it, with the answer's type.
_IMAGES = {
    "image1d_t": ("", {"width": "int", **_CHANNELS}),
    "image2d_t": ("2", {**_PLANE, "dim": "int2"}),
    "image2d_array_t": ("4", {**_PLANE, "dim": "int2", "array_size": "size_t"}),
    "image3d_t": ("4", {**_PLANE, "dim": "int4", "depth": "int"}),
}
_TEXELS = {"f": "float4", "i": "int4", "ui": "uint4"}


def _signatures(image: str) -> Iterator[tuple[str, str, list[str]]]:
    """The result, the name and the parameters of each built-in function that takes this type."""
    lanes, queries = _IMAGES[image]
    read, written = f"__read_only {image}", f"__write_only {image}"
    for ending, texel in _TEXELS.items():
        yield "void", f"write_image{ending}", [written, f"int{lanes}", texel]
        for rest in ([f"int{lanes}"], ["sampler_t", f"int{lanes}"], ["sampler_t", f"float{lanes}"]):
            yield texel, f"read_image{ending}", [read, *rest]
    for query, result in queries.items():
        yield from ((result, f"get_image_{query}", [own]) for own in (read, written))


def go_betweens(source: str) -> str:
    """To put before the source. They have no line tables, so their instructions take the line of their call."""
    used = [x for image in _IMAGES if image in source for x in _signatures(image) if x[1] in source]
    lines = []
    for result, name, parameters in used:
        declared = ", ".join(f"{kind} p{n}" for n, kind in enumerate(parameters))
        call = f"{name}({', '.join(f'p{n}' for n in range(len(parameters)))})"
        body = f"{'return ' * (result != 'void')}{call};"
        lines.append(
            f"static __attribute__((overloadable, nodebug)) {result} _lk_{name}({declared}) {{ {body} }}\n"
        )
    renamed = (f"#undef {name}\n#define {name} _lk_{name}\n" for name in dict.fromkeys(x[1] for x in used))
    return "".join([*lines, *renamed])
