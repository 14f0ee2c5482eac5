"""The command ends without Python's own teardown, and must lose nothing by that."""

import subprocess
import sys

import pytest

PROGRAM = """
import atexit, typer
from bayes_transfer import cli

@cli.app.command()
def job(status: int):
    atexit.register(print, "cleaned up", end="")
    print("unflushed", end=", ")
    raise typer.Exit(status) if status >= 0 else RuntimeError("a fault")

cli.main()
"""


@pytest.mark.parametrize(("given", "status"), [("0", 0), ("3", 3), ("-1", 1)])
def test_output_clean_up_and_exit_status_survive(given, status):
    command = [sys.executable, "-c", PROGRAM, "job", "--", given]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (status, "unflushed, cleaned up")
