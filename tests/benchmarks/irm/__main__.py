"""Benchmarks of invariant representations: one subcommand each."""

import typer

from tests.benchmarks.irm import head, linear, speed

app = typer.Typer(help=__doc__, add_completion=False)
for command in (head.head, linear.minimal, linear.unit_tests, speed.speed):
    app.command()(command)

if __name__ == "__main__":
    app()
