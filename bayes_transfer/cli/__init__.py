"""The ``bayes-transfer`` command. Numerical libraries load only once a job starts."""

import atexit
import gc
import os
import sys

import typer

from bayes_transfer.cli.check_gpu import check_gpu
from bayes_transfer.cli.images.classify import classify
from bayes_transfer.cli.images.colored_mnist import colored_mnist
from bayes_transfer.cli.images.demo import demo
from bayes_transfer.cli.images.evaluate import evaluate
from bayes_transfer.cli.images.restore import restore
from bayes_transfer.cli.images.train import train
from bayes_transfer.cli.options import with_groups
from bayes_transfer.cli.outputs import plain_messages
from bayes_transfer.cli.tables.commands import direction, invariant, multitask
from bayes_transfer.cli.tables.count import count

app = typer.Typer(
    help="Transfer learning with uncertainty you can report.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
)
for command in (
    demo,
    classify,
    count,
    evaluate,
    train,
    invariant,
    multitask,
    colored_mnist,
    restore,
    direction,
    check_gpu,
):
    app.command()(with_groups(plain_messages()(command)))


def main() -> None:
    """Run `app` as a process of its own.

    Torch, JAX and PyMC make a million objects as they load. Searching those for garbage, and taking
    them apart at the end, would add a third to a short job.
    """
    gc.set_threshold(200_000)
    status: list[int] = []

    @atexit.register  # Those that are registered later run before it.
    def leave() -> None:
        if status:
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(*status)

    try:
        app()
    except SystemExit as stop:
        status += [stop.code] if isinstance(stop.code, int) else []
        raise
