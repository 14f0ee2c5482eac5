"""Benchmarks of the regression behind the table estimators: one subcommand each."""

import typer

from tests.benchmarks.regression import adapting, exactness, memory, soak

app = typer.Typer(help=__doc__, add_completion=False)
for command in (
    adapting.adapting,
    adapting.again,
    adapting.no_harm,
    exactness.exactness,
    memory.memory,
    soak.soak,
):
    app.command()(command)

if __name__ == "__main__":
    app()
