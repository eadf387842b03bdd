"""The table of importers: the functions over ops that stand for ONNX operators."""

from collections.abc import Callable, Container, Mapping
from functools import partial
from typing import Any

from kernelry.formats.importer import Function, Importer

# (domain, operator) -> the first opset that an importer serves -> the importer
IMPORTERS: dict[tuple[str, str], dict[int, Importer]] = {}


def imports(
    op: str,
    *,
    since: int = 1,
    domain: str = "",
    only: Mapping[str, Container[Any]] | None = None,
    max_outputs: int | None = 1,
    like: Callable[..., Any] | None = None,
    supplied: bool = False,
) -> Callable[[Function], Function]:
    """Register the importer of `op` for all opsets from `since` on, in place of any other.

    `only` limits attributes' values.
    """

    def register(function: Function) -> Function:
        earlier = {n: old for n, old in IMPORTERS.get((domain, op), {}).items() if n < since}
        IMPORTERS[domain, op] = {
            **earlier,
            since: Importer(function, only or {}, max_outputs, like, supplied),
        }
        return function

    return register


def is_supplied(domain: str, op: str) -> bool:
    """Whether a user has registered an importer of `op`."""
    return any(importer.supplied for importer in IMPORTERS.get((domain, op), {}).values())


def importer_for(domain: str, op: str, opset: int) -> Importer | None:
    versions = IMPORTERS.get((domain, op), {})
    since = max((first for first in versions if first <= opset), default=None)
    return None if since is None else versions[since]


imports_microsoft = partial(imports, domain="com.microsoft")
