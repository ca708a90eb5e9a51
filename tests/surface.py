"""This module lists what users of Corral can rely on, in a form that does not depend on internal names.

A line is a subject, followed by what holds for it, with " | " between them. For a new release, run
`python -m tests.surface > tests/released/COMMIT.txt`. The file of an earlier release is never rewritten.
"""

import ast
import dataclasses
import enum
import inspect
import json
import os
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from contextlib import closing, contextmanager, suppress
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path
from typing import Annotated, Literal, get_args, get_origin, get_type_hints, is_typeddict
from unittest import mock

import msgspec
import typer
from prometheus_client.parser import text_string_to_metric_families
from pydantic import AliasChoices, BaseModel

import corral
from tests import scripted
from tests.compat import united_stand_in
from tests.processes import eventually
from tests.serving import CORRAL, serving

# Public paths are strings, so that a tool which rewrites imports cannot move them along with the code.
MODULES = ("corral", "corral.batch", "corral.catalog", "corral.compat")
UNITED = "corral.compat.united"
PROTOCOL = "corral.backends.external.protocol"

REQUIRED = "required"
_BAR = " | "
_SPECIAL = re.compile(r"__(a?(enter|exit|iter|next)|call|len|getitem)__")


def today(scratch, public=None):
    """This gives each subject's traits. Only the names in `public`, if given, stand for their classes."""
    found = defaultdict(set)
    with mock.patch.dict(os.environ, CORRAL_HOME=str(scratch / "home")):
        for part in (_library(public), _command_line(), _variables(), _application(), _server(scratch)):
            for subject, *traits in part:
                found[subject].update(traits)
    return dict(found)


def as_text(surface):
    return "".join(_BAR.join([subject, *sorted(surface[subject])]) + "\n" for subject in sorted(surface))


def from_text(text):
    return {subject: set(traits) for subject, *traits in (line.split(_BAR) for line in text.splitlines())}


def broken(released, now):
    """This gives a line for each thing that is gone, and for each that an old caller would now have to give."""
    lines = []
    for subject, traits in released.items():
        if subject not in now:
            lines.append(f"{subject}: gone")
        elif lost := traits - now[subject] - {REQUIRED}:
            lines.append(f"{subject}: was {sorted(lost)}, is {sorted(now[subject] - traits)}")
    for subject, traits in now.items():
        owner = subject.rpartition("(")[0]
        if REQUIRED in traits and owner in released and REQUIRED not in released.get(subject, ()):
            lines.append(f"{subject}: newly required")
    return sorted(lines)


def _library(public):
    exported = {}
    for name in MODULES:
        module = import_module(name)
        exported |= {f"{name}.{one}": getattr(module, one) for one in module.__all__ if hasattr(module, one)}
    names = defaultdict(list)
    for name, thing in exported.items():
        if inspect.isclass(thing) and (public is None or f"python {name}" in public):
            names[thing].append(name)
    with suppress(ImportError, AttributeError):
        exported["corral.cluster:app"] = import_module("corral.cluster").app
    with _united() as plugin:
        exported |= plugin
    for name, thing in exported.items():
        path = f"python {name}"
        if inspect.isclass(thing) and not get_origin(thing):
            yield from _class(path, thing, names)
        elif inspect.isfunction(thing):
            yield from _function(path, thing, names)
        else:
            yield (path, _default(thing)) if isinstance(thing, str) else (path,)
    # Importing it needs gRPC, so its names are left to tests/extras/test_released_protocol.py.
    place = Path(corral.__file__).parents[1].joinpath(*PROTOCOL.split("."))
    if place.with_suffix(".py").exists() or (place / "__init__.py").exists():
        yield (f"python {PROTOCOL}",)


@contextmanager
def _united():
    """This gives what United finds in the plugin, and then forgets the modules that hold the stand-in."""
    stand_ins, before = united_stand_in.modules(), set(sys.modules)
    sys.modules.update(stand_ins)
    try:
        module = import_module(UNITED)
        yield {f"{UNITED}.{name}": getattr(module, name) for name in module.__all__}
    finally:
        for name in set(sys.modules) - before:
            held = list(vars(sys.modules[name]).values()) if name.startswith("corral.") else ()
            if any(value is one for value in held for one in stand_ins.values()):
                del sys.modules[name]
        for name in stand_ins:
            del sys.modules[name]


def _class(path, kind, names):
    bases = [name for base in kind.__mro__[1:] for name in names.get(base, ())]
    bases += [base.__name__ for base in kind.__mro__[1:-1] if base.__module__ == "builtins"]
    bases += ["BaseModel"] * issubclass(kind, BaseModel)
    yield path, *(f"is a {base}" for base in bases)
    if issubclass(kind, enum.Enum):
        yield from ((f"{path}.{name}", _default(member.value)) for name, member in kind.__members__.items())
        return
    if is_typeddict(kind):
        yield from ((f"{path}[{name}]",) for name in kind.__annotations__)
        return
    if issubclass(kind, BaseModel):
        yield from _keywords(path, kind)
    elif issubclass(kind, Exception) and not inspect.isfunction(kind.__init__):
        yield f"{path}(message)", "at 0", REQUIRED
    else:
        yield from _arguments(path, inspect.signature(kind).parameters.values())
    yield from _attributes(path, kind, names, ())
    yield from ((f"{path}.{name}",) for name in _set_on_instances(kind) if not name.startswith("_"))
    for name, member in _members(kind).items():
        # United calls these two, whatever their names suggest.
        is_hook = UNITED in path and name in ("_load", "_raw_generate")
        if name.startswith("_") and not (is_hook or _SPECIAL.fullmatch(name)):
            continue
        if isinstance(member, classmethod | staticmethod) or inspect.isfunction(member):
            function = inspect.unwrap(getattr(member, "__func__", member))
            skip = 0 if isinstance(member, staticmethod) else 1
            yield from _function(f"{path}.{name}", function, names, skip)
            if not inspect.isfunction(member):
                yield f"{path}.{name}", "on the class"


def _members(kind):
    return {name: one for base in reversed(kind.__mro__) if _ours(base) for name, one in vars(base).items()}


def _ours(kind):
    return inspect.isclass(kind) and kind.__module__.partition(".")[0] == "corral"


def _set_on_instances(kind):
    if issubclass(kind, Exception):
        with suppress(TypeError):
            return list(vars(kind("message")))
    elif kind.__name__ in ("Engine", "AsyncEngine", "Catalog"):
        with suppress(TypeError), closing(corral.Engine()) as engine:
            if isinstance(engine.catalog, kind):
                return list(vars(engine.catalog))
            with closing(kind()) as instance:
                return list(vars(instance))
    return []


def _function(path, function, names, skip=0):
    yield path, "async" if inspect.iscoroutinefunction(function) else "plain"
    if not path.endswith("__"):
        yield from _arguments(path, list(inspect.signature(function).parameters.values())[skip:])
    yield from _reached(f"{path}()", _returned(function), names, ())


def _returned(function):
    """This evaluates the result's annotation alone, since those of the arguments are free to change."""
    hint = function.__annotations__.get("return")
    return eval(hint, function.__globals__) if isinstance(hint, str) else hint


def _arguments(path, parameters):
    for place, one in enumerate(parameters):
        if one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD):
            yield (f"{path}({'*' if one.kind == one.VAR_POSITIONAL else '**'})",)
        elif not one.name.startswith("_"):
            traits = [REQUIRED if one.default is one.empty else _default(one.default)]
            traits += [f"at {place}"] * (one.kind != one.KEYWORD_ONLY)
            traits += ["by name"] * (one.kind != one.POSITIONAL_ONLY)
            yield f"{path}({place if one.kind == one.POSITIONAL_ONLY else one.name})", *traits


def _default(value):
    """This writes a default without the name of its class, which may be internal."""

    def plain(other):
        if isinstance(other, BaseModel | msgspec.Struct) or dataclasses.is_dataclass(other):
            return "<object>"
        if isinstance(other, set | frozenset):
            return sorted(other)
        if isinstance(other, enum.Enum):
            return other.value
        return str(other) if isinstance(other, Path | bytes) else "<object>"

    return "= " + json.dumps(value, default=plain).replace("|", r"\u007c")


def _attributes(path, kind, names, above):
    """This lists a class's fields and properties, and those of whatever they hold."""
    if issubclass(kind, BaseModel):
        hints = {name: field.annotation for name, field in kind.model_fields.items()}
    else:
        hints = get_type_hints(kind)
    for name, member in _members(kind).items():
        if getter := getattr(member, "fget", None) or getattr(member, "func", None):
            hints[name] = _returned(getter)
    for name, hint in hints.items():
        if not name.startswith("_"):
            yield (f"{path}.{name}",)
            yield from _reached(f"{path}.{name}", hint, names, (*above, kind))


def _reached(path, hint, names, above):
    for kind in filter(_ours, _leaves(hint)):
        if kind in names:
            yield path, *(f"gives {name}" for name in names[kind])
        elif kind not in above:
            yield from _attributes(path, kind, names, above)


def _leaves(hint):
    """This gives the classes and literals in an annotation, through its unions and containers."""
    origin, inner = get_origin(hint), get_args(hint)
    if origin in (None, Literal):
        return [hint]
    return [origin, *(leaf for one in (inner[:1] if origin is Annotated else inner) for leaf in _leaves(one))]


def _keywords(path, model, prefix="", above=()):
    """This lists every spelling that a Pydantic model takes, with nested ones as `outer.inner`."""
    if not model.__pydantic_fields_complete__:
        model.model_rebuild()
    for name, field in model.model_fields.items():
        alias = field.validation_alias or name
        spellings = alias.choices if isinstance(alias, AliasChoices) else [alias]
        first, *others = sorted(spellings, key=lambda spelling: spelling != name)
        leaves = _leaves(field.annotation)
        traits = [
            f"takes {one!r}" for leaf in leaves if get_origin(leaf) is Literal for one in get_args(leaf)
        ]
        traits += [f"or {other}" for other in others]
        # A nested field may belong to one of several shapes, and a new shape is an addition.
        if not prefix:
            is_required = field.is_required()
            traits.append(REQUIRED if is_required else _default(field.get_default(call_default_factory=True)))
        yield f"{path}({prefix}{first})", *traits
        for inner in filter(_is_model, leaves):
            if inner not in (*above, model):
                yield from _keywords(path, inner, f"{prefix}{first}.", (*above, model))


def _is_model(kind):
    return inspect.isclass(kind) and issubclass(kind, BaseModel)


def _run_corral(*arguments):
    (script,) = entry_points(group="console_scripts", name="corral")
    with mock.patch("sys.argv", ["corral", *arguments]), mock.patch("signal.signal"):
        script.load()()


class _CaughtError(BaseException):
    """This carries an object out of the command, before the command can use it."""


def _first_argument_of(target, *arguments):
    """This runs `corral` as far as its first call of `target`."""

    def catch(first, *_, **__):
        raise _CaughtError(first)

    try:
        with mock.patch(target, catch):
            _run_corral(*arguments)
    except _CaughtError as caught:
        return caught.args[0]
    raise AssertionError(f"`corral {' '.join(arguments)}` did not call {target}.")


def _command_line():
    yield from _command("cli corral", typer.main.get_command(_first_argument_of("typer.Typer.__call__")))
    if subprocess.run([*CORRAL, "--version"], capture_output=True).stdout.startswith(b"corral "):
        yield ("cli python -m corral",)


def _command(path, command):
    yield (path,)
    arguments = [one for one in command.params if one.param_type_name == "argument"]
    for one in command.params:
        variables = [one.envvar] if isinstance(one.envvar, str) else one.envvar or []
        traits = [f"${variable}" for variable in variables]
        traits += [f"takes {choice!r}" for choice in one.type_descriptor.choices or ()]
        traits += ["repeats"] * (one.multiple or one.nargs == -1)
        traits += [REQUIRED] if one.required else [] if one.default is None else [_default(one.default)]
        if one in arguments:
            yield f"{path}(argument {arguments.index(one)})", *traits
        else:
            first, *others = *one.opts, *one.secondary_opts
            traits += [f"or {other}" for other in others]
            yield f"{path}({first})", *traits, "switch" if one.is_flag else "value"
    for name, inner in getattr(command, "commands", {}).items():
        yield from _command(f"{path} {name}", inner)


def _variables():
    """This lists the variables that the source reads by a literal or a constant."""
    trees = [ast.parse(file.read_bytes()) for file in Path(corral.__file__).parent.rglob("*.py")]
    constants = {
        ast.unparse(node.targets[0]): node.value
        for tree in trees
        for node in tree.body
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant)
    }
    for node in (node for tree in trees for node in ast.walk(tree)):
        match node:
            case (
                ast.Call(ast.Attribute(attr="getenv"), [key, *_])
                | ast.Call(ast.Attribute(ast.Attribute(attr="environ"), "get"), [key, *_])
                | ast.Subscript(ast.Attribute(attr="environ"), key, ast.Load())
            ):
                key = constants.get(ast.unparse(key).rpartition(".")[2], key)
                if isinstance(key, ast.Constant):
                    yield (f"env {key.value}",)


def _application():
    """This lists the routes of `corral serve`, and the variables that it looks up on its way to them."""
    read, get = set(), os.environ.get

    def noting(name, default=None):
        if sys._getframe(1).f_globals["__name__"].startswith("corral."):
            read.add(name)
        return get(name, default)

    # /openapi.json would leave out the aliases and the hidden routes.
    with mock.patch.object(os.environ, "get", noting):
        application = _first_argument_of("uvicorn.Config", "serve", "--port", "0")
    yield from ((f"env {name}",) for name in read)
    for route in application.routes:
        spellings = {f"{route.path}/", route.path.replace("/api/v1/", "/api/latest/")} - {route.path}
        others = [f"or {one}" for one in spellings if "{" not in one and route.path_regex.match(one)]
        for method in route.methods:
            path = f"http {method} {re.sub(r'{[^}]*}', '{}', route.path)}"
            yield path, *others
            if dependant := getattr(route, "dependant", None):
                yield from ((f"{path}(?{one.alias})",) for one in dependant.query_params)
                for body in dependant.body_params:
                    for model in filter(_is_model, _leaves(body.field_info.annotation)):
                        yield from _keywords(path, model)


def _server(scratch):
    """This lists what a running server replies under /corral, logs and measures."""
    flags = ["--log-format", "json", "--log-prompts", "--api-key", "k", "--threads", 1, "--context", 512]
    model = scripted.write(scratch / "dense.gguf")
    with serving(model, "--models-dir", scratch, *flags) as server:
        http = server.http
        http.headers["x-api-key"] = "k"
        # The log leaves out what is zero, so these raise each count but those of drafts, which depend on speed.
        story = "Once upon a time there was a model. " * 4
        for body in (
            {"prompt": story + "It ran."},
            {"prompt": story + "So they say.", "choices": ["a long and dictated reply"], "max_tokens": 40},
            {"prompt": story, "model": "absent"},
        ):
            http.post("/v1/completions", json={"max_tokens": 4, "temperature": 0} | body)
        http.post("/v1/chat/completions", json={"messages": [{"role": "user", "content": "Think"}]})
        assert eventually(lambda: sum("/completions" in line for line in server.log) == 4)
        assert eventually(lambda: http.get("/corral/activity").json().get("samples"))
        yield from _metrics(http.get("/metrics").text)
        for name in ("activity", "caller", "catalog", "forms", "models"):
            yield from _reply(f"reply GET /corral/{name} ", http.get(f"/corral/{name}").json())
        for group in http.get("/corral/forms").json().get("settings", ()):
            yield from ((f"http POST /corral/load(settings.{one['name']})",) for one in group["fields"])
        for name in ("estimate", "load", "unload"):
            reply = http.post(f"/corral/{name}", json={"model": "dense"})
            yield from _reply(f"reply POST /corral/{name} ", reply.json())
    for line in server.log:
        if "/completions" in line:
            yield from ((f"log {key}",) for key in json.loads(line))


def _reply(path, value):
    if isinstance(value, dict):
        for key, inner in value.items():
            yield (f"{path}{key}",)
            yield from _reply(f"{path}{key}.", inner)
    elif isinstance(value, list):
        for inner in value:
            yield from _reply(f"{path.removesuffix('.')}[].", inner)


def _metrics(text):
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            traits = [f"label {label}" for label in sample.labels]
            traits += [f"kind={sample.labels['kind']}"] if "kind" in sample.labels else []
            yield f"metric {sample.name}", family.type, *traits


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.stdout.write(as_text(today(Path(folder))))
