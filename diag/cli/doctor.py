import contextlib
import sys
import textwrap
import warnings

import click
import msgspec


@click.command("doctor")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
def command(as_json: bool) -> None:
    """Show which backends and tools work on this machine, and how to fix the rest."""
    from diag.doctor import examine

    # Libraries print and warn as they are imported.
    with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        checks = examine()
    if as_json:
        click.echo(msgspec.json.format(msgspec.json.encode({"checks": checks})))
        return
    for kind in dict.fromkeys(check.kind for check in checks):
        click.echo(kind.capitalize() + ("" if kind == "machine" else "s"))
        for check in (check for check in checks if check.kind == kind):
            lead = f"  {'ok' if check.ok else 'no':3}{check.name:18} "
            lines = textwrap.wrap(check.detail, 79 - len(lead), break_long_words=False, break_on_hyphens=False)
            click.echo(lead + f"\n{' ' * len(lead)}".join(lines))
