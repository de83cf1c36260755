"""Tables of options. A table is a dataclass whose fields are `Option`s.

The one table gives the checked settings, Python's keywords with their types and help, the
commands' flags, and the settings of results that were saved before an option existed.
"""

import inspect
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, fields
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar, dataclass_transform

from relutail import checks
from relutail.checks import InputError

T = TypeVar("T")
P = ParamSpec("P")
Settings = Mapping[str, Any]
Progress = Callable[[float, float], None]
UNSET: Any = object()


@dataclass(eq=False)
class Option(Generic[T]):
    kind: type  # what a command's text is read as; `object` for an option of Python's only
    default: Any  # a value, or a function of the settings above it in the table
    check: Callable[[str, Any], Any]  # from its name and value to the clean value
    help: str
    _: KW_ONLY
    takes_commas: bool = True  # whether a command reads them as a list
    applies: Callable[[Settings], bool] = lambda _: True  # to the task, which comes first
    otherwise: Any = UNSET  # its value where it does not apply, if that is not the default
    older: Any = UNSET  # for an option added after format 1: its value in results without it

    if TYPE_CHECKING:  # a field reads as T, and its keyword takes a list too

        def __get__(self, instance: object, owner: object = None) -> T: ...
        def __set__(self, instance: object, value: T | Iterable[T] | None) -> None: ...

    @property
    def described(self) -> str:
        plain = self.default is not None and not callable(self.default) and self.kind is not bool
        shown = ",".join(map(str, checks.listed("default", self.default))) if plain else ""
        return f"{self.help} [default: {shown}]" if plain else self.help


@dataclass_transform(kw_only_default=True)
def table(cls: type[T]) -> type[T]:
    """A frozen dataclass. Type checkers are not told, since mypy then misreads an `Option`."""
    return dataclass(frozen=True, kw_only=True)(cls)


@table
class Saving:
    """The keywords of every function that can save and carry on."""

    out: str | os.PathLike[str] | None = None
    overwrite: bool = False
    progress: Progress | bool | None = None

    @staticmethod
    def taken_from(options: dict[str, Any]) -> "Saving":
        return Saving(**{f.name: options.pop(f.name, f.default) for f in fields(Saving)})


def options_of(table: Any) -> dict[str, Option]:
    return {f.name: f.default for f in fields(table) if isinstance(f.default, Option)}


def settle(table: Any, given: Settings, where_they_apply: Collection[str] = ()) -> dict[str, Any]:
    """Every option's checked value, with None in `given` for the default.

    An option that does not apply is refused, unless it is one of `where_they_apply`.
    """
    options, settings = options_of(table), dict[str, Any]()
    for name in given.keys() - options.keys():
        raise InputError(f"There is no option {name!r}.{checks.suggest(name, options)}")
    for name, option in options.items():
        value = checks.plain(given.get(name))
        if not option.applies(settings):
            if value is not None and name not in where_they_apply:
                raise InputError(
                    f"{name} does not apply to task {settings['task']}. Change the task, or "
                    "leave it out."
                )
            settings[name] = option.default if option.otherwise is UNSET else option.otherwise
        elif value is not None:
            settings[name] = option.check(name, value)
        else:
            default = option.default
            settings[name] = default(settings) if callable(default) else default
    return settings


def older_values(table: Any) -> dict[str, Any]:
    return {name: o.older for name, o in options_of(table).items() if o.older is not UNSET}


def without_older_values(table: Any, settings: Settings) -> dict[str, Any]:
    """`settings` as they were known before any option that is at its older value was added."""
    older = older_values(table)
    return {name: value for name, value in settings.items() if value != older.get(name, UNSET)}


def keywords_of(table: Callable[P, Any]) -> Callable[[Callable[..., T]], Callable[P, T]]:
    """Show a function's `**options` as the fields of `table`, to type checkers and to `help`."""

    def show(function: Callable[..., T]) -> Callable[P, T]:
        options, parameters = options_of(table), []
        for name, parameter in inspect.signature(table).parameters.items():
            if option := options.get(name):
                default = None if callable(option.default) else option.default
                parameter = parameter.replace(default=default, annotation=parameter.empty)
            parameters.append(parameter)
        parameters.sort(key=lambda parameter: parameter.name not in options)
        function.__signature__ = inspect.signature(function).replace(parameters=parameters)  # type: ignore[attr-defined]
        lines = [f"    {name}: {option.described}" for name, option in options.items()]
        function.__doc__ = "\n".join([inspect.getdoc(function) or "", "", "Options:", *lines])
        return function

    return show
