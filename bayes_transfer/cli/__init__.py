"""The ``bayes-transfer`` command. Numerical libraries load only once a job starts."""

import typer

from bayes_transfer.cli.classify import classify
from bayes_transfer.cli.colored_mnist import colored_mnist
from bayes_transfer.cli.demo import demo
from bayes_transfer.cli.direction import direction
from bayes_transfer.cli.evaluate import evaluate
from bayes_transfer.cli.gpu.command import check_gpu
from bayes_transfer.cli.invariant import invariant
from bayes_transfer.cli.multitask import multitask
from bayes_transfer.cli.restore import restore
from bayes_transfer.cli.train import train

app = typer.Typer(
    help="Transfer learning with uncertainty you can report.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
)
app.command()(demo)
app.command()(classify)
app.command()(evaluate)
app.command()(train)
app.command()(invariant)
app.command()(multitask)
app.command()(colored_mnist)
app.command()(restore)
app.command()(direction)
app.command()(check_gpu)
