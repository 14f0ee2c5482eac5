"""How commands report problems: one plain message each, and no traceback."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import typer

from bayes_transfer.runtime.files import printable


@contextmanager
def plain_messages() -> Iterator[None]:
    """Print warnings once each, and turn bad input into a message and exit status 1.

    Every command is wrapped in this when it is registered.
    """
    show = cache(lambda text: typer.echo(f"Warning: {text}", err=True))
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: show(printable(message))
        try:
            yield
        except (ValueError, TypeError, OSError) as error:
            typer.echo(f"Error: {printable(error)}", err=True)
            raise typer.Exit(1) from error
