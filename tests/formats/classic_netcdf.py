"""A writer of classic NetCDF files, from the format's grammar. The peers' tests check it."""

import numpy as np

TYPES = "i1", "S1", "i2", "i4", "f4", "f8", "u1", "u2", "u4", "i8", "u8"
CODES = {name: code for code, name in enumerate(TYPES, 1)}


def padded(content):
    return content + bytes(-len(content) % 4)


def classic(path, variables, version=1, streaming=False):
    """Write `{name: (dimensions, values, attributes)}`, in which `time` is unlimited."""

    def number(value, nbytes=8 if version == 5 else 4):
        return value.to_bytes(nbytes, "big")

    def text(name):
        return number(len(name.encode())) + padded(name.encode())

    def listed(tag, items):
        return number(tag if items else 0, 4) + number(len(items)) + b"".join(items)

    def stored(values):
        return values.astype(values.dtype.newbyteorder(">")).tobytes()

    def attribute(name, value):
        row = np.frombuffer(value.encode(), "S1") if isinstance(value, str) else np.ravel(value)
        return (
            text(name)
            + number(CODES[row.dtype.str[1:]], 4)
            + number(len(row))
            + padded(stored(row))
        )

    sides = {d: n for axes, v, _ in variables.values() for d, n in zip(axes, v.shape, strict=True)}
    records = sides.get("time", 0)
    in_record = [name for name, (axes, _, _) in variables.items() if "time" in axes]
    fixed = [name for name in variables if name not in in_record]
    sizes = {
        name: len(padded(stored(np.empty(values.shape[name in in_record :], values.dtype))))
        for name, (_, values, _) in variables.items()
    }

    def header(start):
        order = fixed + in_record
        entries = [
            text(name)
            + number(len(axes))
            + b"".join(number(list(sides).index(axis)) for axis in axes)
            + listed(12, [attribute(*item) for item in attributes.items()])
            + number(CODES[values.dtype.str[1:]], 4)
            + number(sizes[name])
            + number(
                start + sum(map(sizes.get, order[: order.index(name)])), 4 if version == 1 else 8
            )
            for name, (axes, values, attributes) in variables.items()
        ]
        return (
            b"CDF"
            + bytes([version])
            + (b"\xff" * len(number(0)) if streaming else number(records))
            + listed(
                10, [text(axis) + number(0 if axis == "time" else n) for axis, n in sides.items()]
            )
            + listed(12, [attribute("history", "written by a test")])
            + listed(11, entries)
        )

    content = [header(len(header(0))), *(padded(stored(variables[name][1])) for name in fixed)]
    for record in range(records):
        slabs = [stored(variables[name][1][record : record + 1]) for name in in_record]
        content += slabs if len(slabs) == 1 else map(padded, slabs)
    path.write_bytes(b"".join(content))
    return path
