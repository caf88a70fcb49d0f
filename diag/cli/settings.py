"""Defaults for the commands' options, from [tool.diag] in the nearest pyproject.toml."""

import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from diag.cli.options import comma_list
from diag.errors import DiagError, suggest

IGNORED = "diag.ignored"  # in click's meta: the codes that are accepted everywhere
_NOT_SETTINGS = ("out", "help")  # a run folder is never used twice
_SWEPT = ("batch-size", "seq-len", "dtype")  # only a sweep takes several
_STEP_CHOICES = {"step": None, "steps": None, "window": "steps"}  # each with its value when unused
_OUR_NAME = r"(torch[-_]?)?diag"
# As a table's name or a key, and not inside a value, as in a list of dependencies.
_NAMES_OUR_TABLE = re.compile(
    rf"""(?im)(^[^=#\n]*|[{{,][ \t"']*)(?<![\w-]){_OUR_NAME}["']?[ \t]*(\]|=(?!=)|\.[ \t"']*\w)""".encode()
)
_SOURCE = "diag.settings"  # in click's meta: the file, and the settings that the command takes from it


def apply_settings(context: click.Context, all_commands: Callable[[], dict[str, click.Command]]) -> None:
    file, table = _table()
    if not table:
        return
    from diag.rules.catalogue import entry

    options = {name: _options_of(command) for name, command in all_commands().items()}
    known = sorted({key for own in options.values() for key in own} | {"ignore"})
    for key, value in table.items():
        if key not in known:
            raise DiagError(f"{file}: [tool.diag] has no setting '{key}'. {suggest(key, known)}")
        if isinstance(value, dict):
            raise DiagError(f"{file}: '{key}' takes a value or a list, and not a table.")
    try:
        ignored = [code for item in _as_list(table.get("ignore", [])) for code in comma_list(str(item))]
        context.meta[IGNORED] = [entry(code).code for code in ignored]
    except DiagError as error:
        raise DiagError(f"{file}: the setting 'ignore' is wrong. {error}") from None
    name = context.invoked_subcommand or ""
    own = {
        key: value
        for key, value in table.items()
        if key in options[name] and (name == "sweep" or not _is_for_sweeps(key, value))
    }
    context.meta[_SOURCE] = file, list(own)
    context.default_map = {
        name: {str(options[name][key].name): _checked(file, key, options[name][key], own[key]) for key in own}
    }


def with_its_setting(error: DiagError, context: click.Context, typed: list[str]) -> DiagError:
    """An error about an option names the file, if that is where its value came from."""
    file, keys = context.meta.get(_SOURCE, (None, []))
    key = str(error).partition(" ")[0].removeprefix("--").replace("_", "-")
    is_typed = any(word.partition("=")[0] == f"--{key}" for word in typed)
    return DiagError(f"{file}: the setting '{key}' is wrong. {error}") if key in keys and not is_typed else error


def without_overruled(values: dict[str, Any]) -> dict[str, Any]:
    """Only one choice of steps can hold, so a flag for one overrules a setting for another."""
    source = click.get_current_context().get_parameter_source
    typed = {
        name
        for name in _STEP_CHOICES
        if source(name) == ParameterSource.COMMANDLINE and values[name] not in ("range", "steps")
    }
    from_file = (
        name for name in _STEP_CHOICES if source(name) == ParameterSource.DEFAULT_MAP and values[name] != "range"
    )
    return values | {name: _STEP_CHOICES[name] for name in from_file if typed}


def _is_for_sweeps(key: str, value: Any) -> bool:
    return key in _SWEPT and len(comma_list(",".join(map(str, _as_list(value))))) > 1


def _checked(file: Path | None, key: str, option: click.Option, value: Any) -> Any:
    """click would blame a flag that the user never typed."""
    if option.is_flag and not isinstance(value, bool):
        raise DiagError(f"{file}: the setting '{key}' must be true or false, not {value!r}.")
    typed, context = _as_typed(option, value), click.Context(click.Command(key))
    try:
        option.process_value(context, typed)
    except (click.BadParameter, DiagError) as error:
        raise DiagError(f"{file}: the setting '{key}' is wrong. {error}") from None
    return typed


def _table() -> tuple[Path | None, dict[str, Any]]:
    folders = (Path.cwd(), *Path.cwd().parents)
    file = next((each for folder in folders if (each := folder / "pyproject.toml").is_file()), None)
    try:
        content = file.read_bytes() if file else b""
    except OSError as error:
        raise DiagError(f"Cannot read the settings in {file}: {error.strerror}.") from None
    if not _NAMES_OUR_TABLE.search(content.replace(b"\0", b"")):  # the zeros are UTF-16's
        return file, {}
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    try:
        document = tomllib.loads(content.decode("utf-8-sig"))
        if misspelt := _misspelt_table(document):
            raise DiagError(f"{file}: diag reads its settings from [tool.diag], and not from [{misspelt}].")
        return file, dict(document.get("tool", {}).get("diag", {}))
    except (ValueError, TypeError, AttributeError) as error:
        is_encoding = isinstance(error, UnicodeError) or b"\0" in content
        cause = "it is not UTF-8, which TOML requires. Save it as UTF-8." if is_encoding else error
        raise DiagError(f"Cannot read the settings in {file}: {cause}") from None


def _misspelt_table(document: dict[str, Any]) -> str | None:
    """Ignoring one would let a gate pass that the user believes to be set."""
    tools = {name: table for name, table in document.items() if name.lower() in ("tool", "tools")}
    names = [*document, *(f"{top}.{name}" for top, table in tools.items() for name in table)]
    ours = (name for name in names if re.fullmatch(_OUR_NAME, name.rpartition(".")[2], re.IGNORECASE))
    return next((name for name in ours if name != "tool.diag"), None)


def _options_of(command: click.Command) -> dict[str, click.Option]:
    options = (param for param in command.params if isinstance(param, click.Option))
    named = {flag[2:]: option for option in options for flag in option.opts if flag.startswith("--")}
    return {key: option for key, option in named.items() if key not in _NOT_SETTINGS}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _as_typed(option: click.Option, value: Any) -> Any:
    """As it would be on the command line."""
    if option.is_flag:
        return value
    texts = [str(item) for item in _as_list(value)]
    return texts if option.multiple else ",".join(texts)
