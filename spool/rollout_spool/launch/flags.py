"""What the commands share, and flags made from a record's fields so that the two cannot drift."""

import inspect
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any, get_args

import msgspec
from msgspec import inspect as types

from rollout_spool import __version__
from rollout_spool.errors import SetupError

if TYPE_CHECKING:  # the engine's venv has no typer, so it is imported on first use
    import typer

_SCALARS = {types.IntType: int, types.FloatType: float, types.BoolType: bool}


def new_app(**options: Any) -> "typer.Typer":
    """Its help is plain text: in rich's table, 80 columns cut the names of flags short."""
    import typer

    return typer.Typer(
        add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None, **options
    )


def version_option(program: str) -> Any:
    """Use as `version: Annotated[bool, version_option("name")] = False`."""
    import typer

    def show(asked: bool) -> None:
        if asked:
            print(program, __version__)
            raise typer.Exit

    return typer.Option("--version", callback=show, is_eager=True, help="Print the version.")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _kinds(kind: types.Type) -> list[types.Type]:
    """The types that a field may have, but for None."""
    if isinstance(kind, types.Metadata):
        return _kinds(kind.type)
    if isinstance(kind, types.UnionType):
        return [each for member in kind.types for each in _kinds(member)]
    return [] if isinstance(kind, types.NoneType) else [kind]


def _flag_type(field: msgspec.structs.FieldInfo) -> tuple[Any, str | None]:
    """What typer is to parse, and what the help calls it."""
    match _kinds(types.type_info(field.type)):
        case [types.ListType(item_type=item)]:  # the flag may be repeated
            return list[str], "<str>" if _is_text(item) else "<list>"
        case [types.DictType()]:
            return str, "<json>"
        case [types.IntType(), types.ListType()]:
            return str, "<int|list>"
        case [kind]:
            return _SCALARS.get(type(kind), str), None
    return str, None


def _is_text(kind: types.Type) -> bool:
    return isinstance(_kinds(kind)[0], types.StrType | types.LiteralType)


def add_flags(
    command: Callable[..., None],
    *records: type[msgspec.Struct],
    without: Collection[str] = (),
    hidden: Collection[str] = (),
) -> None:
    """Show typer one option for each field, in place of the `**flags` that `command` takes.

    The `hidden` names are no fields. They become flags too, so that `command` can explain them.
    """
    from typer import Option

    annotations: dict[str, Any] = {}
    for field in (field for record in records for field in msgspec.structs.fields(record)):
        if field.name not in without:
            value_type, metavar = _flag_type(field)
            shown = isinstance(field.default, str | int | float) and field.default is not False
            text = get_args(field.type)[-1].description
            text += f" Default: {field.default}." if shown else ""
            names = flag(field.name)
            names += f"/--no{names[1:]}" if field.default is True else ""
            details = Option(names, help=text, metavar=metavar, show_default=False)
            annotations[field.name] = Annotated[value_type | None, details]
    annotations |= {name: Annotated[str | None, Option(flag(name), hidden=True)] for name in hidden}
    parameters = list(inspect.signature(command).parameters.values())[:-1] + [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in annotations.items()
    ]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}


def read_flags(record: type[msgspec.Struct], flags: dict[str, Any]) -> dict[str, Any]:
    """The fields that were given. What is not text is JSON; a list may omit its brackets."""
    given = {}
    for field in msgspec.structs.fields(record):
        if (value := flags.get(field.name)) not in (None, []):
            try:
                given[field.name] = _read(value, _kinds(types.type_info(field.type)))
            except msgspec.DecodeError as error:
                typed = " ".join(value) if isinstance(value, list) else value
                message = f"cannot read {typed!r} as {field.name}, which takes JSON: {error}"
                raise SetupError(message) from None
    return given


def _read(value: Any, kinds: list[types.Type]) -> Any:
    match kinds:
        case [types.ListType(item_type=item)]:
            texts = [value] if isinstance(value, str) else value
            return [each for text in texts for each in _read_list(text, _is_text(item))]
        case [types.IntType(), types.ListType()] if "," in value:
            return _read_list(value, of_text=False)
    is_json = isinstance(value, str) and not _is_text(kinds[0])
    return msgspec.json.decode(value) if is_json else value


def _read_list(text: str, of_text: bool) -> list[Any]:
    listed = text if text.startswith("[") else f"[{text}]"
    if of_text and not text.startswith('["'):  # `</a>`, `42` and `[/INST]` stand for themselves
        with suppress(msgspec.DecodeError, UnicodeError):
            if text.strip():
                return msgspec.json.decode(listed, type=list[str])
        return [text]
    return msgspec.json.decode(listed, type=list[Any])


def write_flags(record: msgspec.Struct) -> list[str]:
    """The arguments that `read_flags` turns back into this record."""
    flags = []
    for name, value in msgspec.to_builtins(record).items():
        text = value if isinstance(value, str) else msgspec.json.encode(value).decode()
        flags.append(flag(name) if value is True else f"{flag(name)}={text}")
    return flags
