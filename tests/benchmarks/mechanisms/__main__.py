"""Benchmarks of the competing experts: one subcommand each."""

import typer

from tests.benchmarks.mechanisms import speed, study

app = typer.Typer(help=__doc__, add_completion=False)
for command in (study.study, study.photos, speed.speed):
    app.command()(command)

if __name__ == "__main__":
    app()
