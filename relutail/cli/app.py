"""The list of commands."""

from importlib import import_module
from importlib.util import find_spec

import typer

app = typer.Typer(
    help="Simulate, measure and predict heavy tails in SGD.",
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


@app.callback()
def _root() -> None:
    pass


for _name in ("estimate", "sgn", "show"):
    if find_spec(f"relutail.cli.{_name}"):
        app.command(_name)(getattr(import_module(f"relutail.cli.{_name}"), _name))
