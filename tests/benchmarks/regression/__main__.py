"""Benchmarks of the regression behind the table estimators: one subcommand each."""

import typer

from tests.benchmarks.regression import (
    adapting,
    calibration,
    exactness,
    local_rows,
    peer,
    soak,
)

app = typer.Typer(help=__doc__, add_completion=False)
for command in (
    adapting.adapting,
    adapting.no_harm,
    calibration.effects,
    calibration.sbc,
    exactness.exactness,
    local_rows.local_rows,
    peer.agreement,
    peer.speed,
    peer.timed,
    peer.memory,
    soak.soak,
):
    app.command()(command)

if __name__ == "__main__":
    app()
