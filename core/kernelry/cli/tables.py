"""Printing rows in aligned columns."""

from collections.abc import Collection, Sequence


def print_table(rows: Sequence[Sequence[str]], numeric: Collection[int] = ()) -> None:
    """The columns at the positions in `numeric` are aligned to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = enumerate(zip(row, widths, strict=True))
        print("  ".join(c.rjust(w) if i in numeric else c.ljust(w) for i, (c, w) in cells).rstrip())
