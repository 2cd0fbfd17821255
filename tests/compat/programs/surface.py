"""Lists what a user of the installed release may rely on, and what it demands of them.

python surface.py NEW_SPOOL
"""

import dataclasses
import inspect
import json
import sys
import typing
from importlib import import_module

import msgspec
import typer

import rollout_client
from rollout_client import cli
from rollout_client.pools.pool import PoolStatus
from rollout_worker import cli as worker_cli


def find(name):
    """A class that users meet but do not import, wherever this release keeps it."""
    ours = (module for key, module in sys.modules.items() if key.startswith("rollout_"))
    homes = (m for m in ours if hasattr(m, name) and "publishing" not in m.__name__)
    return getattr(next(homes), name)


Request, Snapshot, Spool = map(find, ["Request", "Snapshot", "Spool"])
MODULES = [
    *("rollout_client", "rollout_client.aio", "rollout_client.pools", "rollout_client.trl"),
    *("rollout_spool", "rollout_worker"),
]

offers, demands = set(), {}


def add_call(name, call):
    required = demands[name] = []
    for position, parameter in enumerate(inspect.signature(call).parameters.values()):
        if typing.get_origin(parameter.annotation) is typing.Unpack:
            options = typing.get_args(parameter.annotation)[0].__annotations__
            offers.update(f"{name}({option}=)" for option in options)
        elif parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            offers.add(f"{name}({parameter.kind.description})")
        else:
            offers.add(f"{name}({parameter.name}=)")
            if parameter.kind is not parameter.KEYWORD_ONLY:
                offers.add(f"{name}({parameter.name} at {position})")
            if parameter.default is parameter.empty:
                required.append(parameter.name)


def add_class(name, kind):
    offers.update(f"{name} is a {base.__name__}" for base in kind.__mro__)
    offers.update(f"{name} has the code {code}" for code in getattr(kind, "codes", ()))
    demands[f"a subclass of {name}"] = sorted(getattr(kind, "__abstractmethods__", ()))
    if dataclasses.is_dataclass(kind):
        offers.update(f"{name}.{field.name}" for field in dataclasses.fields(kind))
    ours = [base for base in kind.__mro__ if base.__module__.startswith("rollout_")]
    for member in {member for base in ours for member in vars(base)}:
        if member in ("__init__", "__enter__", "__exit__", "__fspath__") or member[0] != "_":
            offers.add(f"{name}.{member}")
            if inspect.isroutine(value := getattr(kind, member)):
                add_call(f"{name}.{member}", value)


def add_record(record):
    """Its fields, and those of the records inside it."""
    for name, schema in msgspec.json.schema(record)["$defs"].items():
        name = name.replace("PoolJob", "Job")  # JSON does not show the name of a class
        offers.update(f"{name}.{field} in JSON" for field in schema["properties"])


def add_command(name, command):
    demands[name] = [parameter.name for parameter in command.params if parameter.required]
    for parameter in command.params:
        offers.update(f"{name} {flag}" for flag in parameter.opts + parameter.secondary_opts)
    for verb, subcommand in getattr(command, "commands", {}).items():
        add_command(f"{name} {verb}", subcommand)


for module in map(import_module, MODULES):
    for name in module.__all__:
        offers.add(full_name := f"{module.__name__}.{name}")
        if inspect.isclass(value := getattr(module, name)):
            add_class(full_name, value)
        elif callable(value):
            add_call(full_name, value)
for call in rollout_client.to_tensors, rollout_client.mismatch:
    fields = dataclasses.fields(inspect.signature(call).return_annotation)
    offers.update(f"{call.__name__}().{field.name}" for field in fields)
for record in Request, rollout_client.Result, Snapshot, PoolStatus:
    add_record(record)
schema = msgspec.json.schema(Request)["$defs"]["Request"]
demands["a request"] = schema["required"]
for name, field in schema["properties"].items():
    offers.add(f"a request's {name} defaults to {field.get('default')}")
add_command("rollout-spool", typer.main.get_command(cli.app))
add_command("rollout-worker", typer.main.get_command(worker_cli.app))
offers.update(f"a spool has {name}" for name in Spool(sys.argv[1]).top.names())

surface = {"imported_from": rollout_client.__file__, "offers": sorted(offers), "demands": demands}
print(json.dumps(surface))
