"""The list of commands."""

import typer

from relutail.cli import estimate, predict, sgn, show, simulate

app = typer.Typer(
    help="Simulate, measure and predict heavy tails in SGD.",
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("sweep-dim")(simulate.sweep_dim)
app.command("sweep-batch")(simulate.sweep_batch)
app.command("sweep")(simulate.sweep)
app.command("simulate")(simulate.simulate)
app.command("predict")(predict.predict)
app.command("estimate")(estimate.estimate)
app.command("sgn")(sgn.sgn)
app.command("show")(show.show)
