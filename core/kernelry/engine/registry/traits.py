"""What passes and backends may assume of an op, whoever declared it."""

from dataclasses import dataclass

KINDS = ("elementwise", "reduction", "movement", "product")


@dataclass(frozen=True, slots=True)
class Traits:
    #: One of `KINDS`, or None.
    kind: str | None = None
    #: Whether its two inputs can change places.
    commutative: bool = False
    #: The inputs that are usually constant, and worth packing once.
    weights: tuple[str, ...] = ()
    #: Whether it only names its decomposition, to which it gives way wherever a piece has a kernel.
    layer: bool = False
    #: False for a user's op, which may have the same name as a built-in one.
    built_in: bool = False
