"""The public names keep their signatures, and each is explained."""

import inspect

from tools.public_interface import PINNED, has_code, listing, public_objects


def test_names_and_signatures_are_as_pinned():
    pinned, found = set(PINNED.read_text().splitlines()), set(listing())
    assert sorted(pinned - found) == [], "released names and arguments must keep working"
    assert sorted(found - pinned) == [], (
        "to release, run in tests/: python -m tools.public_interface"
    )


def test_every_name_has_a_docstring():
    def docstring(name, value):
        # A method may inherit one. A class may not, nor keep the one that dataclass makes up.
        text = value.__doc__ if inspect.isclass(value) else inspect.getdoc(value)
        return text and not text.startswith(name.rpartition(".")[2] + "(")

    found = [pair for pair in public_objects() if has_code(pair[1])]
    assert len(found) > 300
    assert [name for name, value in found if not docstring(name, value)] == []
