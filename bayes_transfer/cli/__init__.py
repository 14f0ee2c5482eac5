"""The ``bayes-transfer`` command. Numerical libraries load only once a job starts."""

import typer

from bayes_transfer.cli.gpu.command import check_gpu
from bayes_transfer.cli.images.classify import classify
from bayes_transfer.cli.images.colored_mnist import colored_mnist
from bayes_transfer.cli.images.demo import demo
from bayes_transfer.cli.images.evaluate import evaluate
from bayes_transfer.cli.images.restore import restore
from bayes_transfer.cli.images.train import train
from bayes_transfer.cli.tables.commands import direction, invariant, multitask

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
