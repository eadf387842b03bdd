"""Named settings: a process-wide value, an environment variable, and scoped overrides."""

import numbers
import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import typing_extensions  # by its full name, since Flags has an `override` of its own

from kernelry.engine import errors
from kernelry.engine.errors import FlagError
from kernelry.engine.execution.scope import changed, current_scope, revision
from kernelry.engine.processors import usable_cores
from kernelry.engine.registry import plugins

PREFIX = "KERNELRY_"
_TRUTH = dict.fromkeys(("1", "true", "on", "yes"), True)
_TRUTH |= dict.fromkeys(("0", "false", "off", "no"), False)
_KINDS: dict[type, tuple[type, str]] = {
    bool: (bool, "True or False (1 or 0 in the environment)"),
    int: (numbers.Integral, "a whole number"),
    float: (numbers.Real, "a number"),
    str: (str, "a string"),
}


@dataclass(frozen=True)
class Flag:
    name: str
    default: Any
    doc: str
    choices: tuple[str, ...]
    minimum: float | None

    def checked(self, value: Any, source: str = "") -> Any:
        kind = type(self.default)
        accepted, expected = _KINDS[kind]
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if not isinstance(value, accepted) or isinstance(value, bool) != (kind is bool):
            fix = errors.choices(value, self.choices) if self.choices else f"Use {expected}."
        elif self.choices and value not in self.choices:
            fix = errors.choices(value, self.choices)
        elif self.minimum is not None and kind(value) < self.minimum:
            fix = f"Use {expected} of at least {self.minimum}."
        else:
            return kind(value)
        raise FlagError(f"Flag {self.name}: {value!r}{source} is not valid. {fix}")

    def initial(self) -> Any:
        variable = PREFIX + self.name.upper()
        text = os.environ.get(variable)
        if text is None:
            return self.default
        kind = type(self.default)
        try:
            value = _TRUTH[text.strip().lower()] if kind is bool else kind(text)
        except (KeyError, ValueError):
            value = text
        return self.checked(value, f" from {variable}")


_definitions: dict[str, Flag] = {}
_values: dict[str, Any] = {}


def _flag(name: str) -> Flag:
    if name not in _definitions:
        plugins.import_all_plugins()
    if name not in _definitions:
        raise FlagError(f"Unknown flag {name!r}. {errors.choices(name, sorted(_definitions))}")
    return _definitions[name]


def check_environment() -> None:
    """Refuse a `KERNELRY_` variable that names no flag or holds a bad value."""
    for variable in list(os.environ):
        if variable.startswith(PREFIX) and variable != PREFIX + "BACKEND":
            try:
                _flag(variable.removeprefix(PREFIX).lower()).initial()
            except FlagError as error:
                raise FlagError(f"{error} Correct or unset {variable}.") from None


@contextmanager
def _overridden(values: dict[str, Any]) -> Iterator[None]:
    # Merged on entry, so that a block made earlier keeps the overrides that surround it by then.
    with changed(flags=tuple((dict(current_scope().flags) | values).items())):
        yield


class Flags:
    """Read or set a flag as an attribute. Each is also `KERNELRY_<NAME>` in the environment."""

    def define(
        self,
        name: str,
        default: bool | int | float | str,
        doc: str,
        *,
        choices: Sequence[str] = (),
        minimum: float | None = None,
    ) -> None:
        """Add a flag. Its values have the type of `default`."""
        flag = Flag(name, default, doc, tuple(choices), minimum)
        if not name.isidentifier() or not name.islower() or name[0] == "_" or hasattr(Flags, name):
            raise FlagError(f"{name!r} cannot name a flag. Use lower case, as in 'npu_tiles'.")
        if type(default) not in _KINDS:
            raise FlagError(f"Flag {name}: default {default!r} is not a bool, int, float or str.")
        if _definitions.setdefault(name, flag) != flag:
            raise FlagError(f"Flag {name} is already defined differently. Choose another name.")

    def override(self, **values: Any) -> AbstractContextManager[None]:
        """Set flags inside a `with` block, for this thread or task only."""
        checked = {name: _flag(name).checked(value) for name, value in values.items()}
        return _overridden(checked)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        for overridden, value in current_scope().flags:
            if overridden == name:
                return value
        if name not in _values:
            _values.setdefault(name, _flag(name).initial())
        return _values[name]

    @typing_extensions.override
    def __setattr__(self, name: str, value: Any) -> None:
        _values[name] = _flag(name).checked(value)
        revision.advance()

    @typing_extensions.override
    def __dir__(self) -> list[str]:
        plugins.import_all_plugins()
        return ["define", "override", *_definitions]

    @typing_extensions.override
    def __repr__(self) -> str:
        plugins.import_all_plugins()
        return "\n".join(
            f"{name} = {getattr(self, name)!r}  # {flag.doc}" for name, flag in _definitions.items()
        )


flags = Flags()
flags.define("num_threads", usable_cores(), "Threads for one call.", minimum=1)
flags.define(
    "fallback", "allow", "What to do when a call is forwarded.", choices=("allow", "warn", "error")
)
flags.define("small_route", True, "Forward calls that are under the backend's small_call_limit.")
flags.define("strict", False, "Raise where the small route fails; check each kernel's result.")
flags.define("check_numerics", False, "Raise at the first kernel that makes a NaN.")
