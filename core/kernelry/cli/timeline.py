"""A profile's records along one line of time."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from kernelry.engine.execution.profile import Record

# A call that has no pieces, after the calls that it is a piece of.
_Path = tuple[Record, ...]


def stretches(records: Sequence[Record]) -> Iterator[tuple[Record, float, float]]:
    """Each call with its start and end, and then its pieces.

    A plan may take turns at the pieces of several calls. Those come once for each turn.
    """
    paths: list[_Path] = []
    for record in records:
        outer = tuple(call for call in paths[-1] if call.depth < record.depth) if paths else ()
        if paths and outer == paths[-1]:
            paths.pop()
        paths.append((*outer, record))
    return _nested(sorted(paths, key=lambda path: path[-1].start))


def _nested(paths: list[_Path]) -> Iterator[tuple[Record, float, float]]:
    for _, group in groupby(paths, lambda path: id(path[0])):
        own = list(group)
        yield own[0][0], own[0][-1].start, max(p[-1].start + p[-1].seconds for p in own)
        yield from _nested([path[1:] for path in own if path[1:]])
