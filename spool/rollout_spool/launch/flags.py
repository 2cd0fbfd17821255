"""Command-line flags made from a record's fields, so that the two cannot drift apart."""

import inspect
from collections.abc import Callable, Collection
from typing import Annotated, Any, get_args

import msgspec
from msgspec import inspect as types

from rollout_spool.errors import SetupError

_SCALARS = {types.IntType: int, types.FloatType: float, types.BoolType: bool}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _kind(field: msgspec.structs.FieldInfo) -> types.Type:
    kind = types.type_info(field.type)
    while isinstance(kind, types.Metadata | types.UnionType):  # `X | None` counts as X
        kind = kind.type if isinstance(kind, types.Metadata) else kind.types[0]
    return kind


def add_flags(
    command: Callable[..., None],
    record: type[msgspec.Struct],
    option: Callable[..., Any],
    without: Collection[str] = (),
) -> None:
    """Show typer one `option` for each field, in place of the `**flags` that `command` takes."""
    parameters = list(inspect.signature(command).parameters.values())[:-1]
    for field in msgspec.structs.fields(record):
        if field.name not in without:
            value_type = _SCALARS.get(type(_kind(field)), str)
            shown = isinstance(field.default, str | int | float) and field.default is not False
            details = option(
                flag(field.name)
                + (f"/--no{flag(field.name)[1:]}" if field.default is True else ""),
                help=get_args(field.type)[1].description,
                show_default=shown and str(field.default),
            )
            annotation: Any = Annotated[value_type | None, details]
            parameters.append(
                inspect.Parameter(
                    field.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
                )
            )
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}


def read_flags(record: type[msgspec.Struct], flags: dict[str, Any]) -> dict[str, Any]:
    """The fields that were given. What is not text is JSON; a list may omit its brackets."""
    given = {}
    for field in msgspec.structs.fields(record):
        if (value := flags.get(field.name)) is None:
            continue
        kind = _kind(field)
        if isinstance(value, str) and not isinstance(kind, types.StrType | types.LiteralType):
            bare = isinstance(kind, types.ListType) and not value.startswith("[")
            try:
                value = msgspec.json.decode(f"[{value}]" if bare else value)
            except msgspec.DecodeError as error:
                raise SetupError(f"cannot read {value!r} as {field.name}: {error}") from None
        given[field.name] = value
    return given


def write_flags(record: msgspec.Struct) -> list[str]:
    """The arguments that `read_flags` turns back into this record."""
    flags = []
    for name, value in msgspec.to_builtins(record).items():
        text = value if isinstance(value, str) else msgspec.json.encode(value).decode()
        flags.append(flag(name) if value is True else f"{flag(name)}={text}")
    return flags
