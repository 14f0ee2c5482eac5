"""Reproductions and benchmarks of multi-task learning: one subcommand each."""

import typer

from tests.benchmarks.multitask import figures, generator

app = typer.Typer(help=__doc__, add_completion=False)
for command in (
    generator.generator,
    figures.figures,
):
    app.command()(command)

if __name__ == "__main__":
    app()
