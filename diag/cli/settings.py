"""Defaults for the commands' options, from [tool.diag] in the nearest pyproject.toml."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from diag.errors import DiagError, suggest

IGNORED = "diag.ignored"  # in click's meta: the codes that are accepted everywhere
_NOT_SETTINGS = ("out", "help")  # a run folder is never used twice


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
    context.meta[IGNORED] = [entry(str(code)).code for code in _as_list(table.get("ignore", []))]
    context.default_map = {
        name: {str(own[key].name): _as_typed(own[key], value) for key, value in table.items() if key in own}
        for name, own in options.items()
    }


def _table() -> tuple[Path | None, dict[str, Any]]:
    folders = (Path.cwd(), *Path.cwd().parents)
    file = next((each for folder in folders if (each := folder / "pyproject.toml").is_file()), None)
    try:
        if file is None or b"diag" not in (content := file.read_bytes()):
            return file, {}
        if sys.version_info >= (3, 11):
            import tomllib
        else:
            import tomli as tomllib
        return file, dict(tomllib.loads(content.decode("utf-8-sig")).get("tool", {}).get("diag", {}))
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise DiagError(f"Cannot read the settings in {file}: {error}") from None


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
