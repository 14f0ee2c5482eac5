"""Reproductions and benchmarks of the classical methods: one subcommand each."""

import warnings

import typer

from bayes_transfer.invariance.classical import NoInvariantSetWarning
from tests.benchmarks.invariance_thesis import deletions, figures, known, peers, scale

app = typer.Typer(help=__doc__, add_completion=False)
for command in (
    figures.figures,
    deletions.deletions,
    known.known_environment,
    peers.agreement,
    peers.level,
    peers.speed,
    scale.scale,
):
    app.command()(command)

if __name__ == "__main__":
    warnings.simplefilter("ignore", NoInvariantSetWarning)
    app()
