"""``bayes-transfer train``."""

from pathlib import Path
from typing import Annotated

import typer

import bayes_transfer as bt
from bayes_transfer.cli.images import photos
from bayes_transfer.cli.outputs import check_outputs
from bayes_transfer.runtime import formats
from bayes_transfer.runtime.files import printable


def train(
    labelled: Annotated[Path, typer.Argument(help="A folder with one subfolder per base class.")],
    out: Annotated[
        Path, typer.Option(help="The .nc file to write after each epoch, and to resume from.")
    ] = Path("backbone.nc"),
    architecture: Annotated[str, typer.Option(help="vgg or resnet34.")] = "vgg",
    size: Annotated[int, typer.Option(help="The side that images are resized to: 32 or 84.")] = 84,
    epochs: Annotated[int, typer.Option(help="Passes over the images.")] = 60,
    seed: Annotated[int, typer.Option(help="The random seed.")] = 0,
    *,
    reading: photos.Reading,
) -> None:
    """Train a base network from scratch, to use as --backbone. Run it again to resume."""
    if out.suffix.lower() != ".nc":
        raise ValueError(f"--out {out} must end in .nc, by which --backbone knows a file.")
    check_outputs({"--out": out}, [reading.labels], ["BaseNetwork"], formats.FIT)
    network = bt.fewshot.train_backbone(
        reading.labelled(labelled),
        architecture=architecture,
        size=size,
        epochs=epochs,
        checkpoint=out,
        random_state=seed,
    )
    typer.echo(
        f"Trained on {len(network.classes_)} classes, to a training accuracy of "
        f"{network.history_[-1]['accuracy']:.1%}. Use it with --backbone {printable(out)}"
    )
