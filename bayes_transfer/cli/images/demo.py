"""``bayes-transfer demo``."""

from pathlib import Path
from typing import Annotated, ClassVar

import typer

import bayes_transfer as bt
from bayes_transfer.cli.outputs import check_outputs, unused
from bayes_transfer.runtime.files import printable

_REPORT = Path("demo-report.html")
_SHOTS = 5
_QUERIES = 200


def demo(
    report: Annotated[
        Path | None, typer.Option(help="The HTML report to write.", show_default=str(_REPORT))
    ] = None,
) -> None:
    """Classify real handwritten digits from five examples of each, and write a report."""
    report = report or unused(_REPORT, "--report")
    check_outputs({"--report": report}, [])
    typer.echo(f"Learning 10 handwritten digits from {_SHOTS} scans of each.")
    import numpy as np
    from rich.console import Console
    from rich.table import Table

    from bayes_transfer.data.images.digits import digit_images
    from bayes_transfer.diagnostics.calibration import describe

    images, digits = digit_images(for_priors=False)
    order = np.random.default_rng(0).permutation(len(digits))
    labelled = np.concatenate([order[digits[order] == digit][:_SHOTS] for digit in range(10)])
    new = order[~np.isin(order, labelled)][:_QUERIES]

    classifier = bt.FewShotClassifier(_backbone(), random_state=0)
    classifier.fit(images[labelled], digits[labelled])
    table = Table(f"On {len(new)} other scans", "")
    for row in describe(classifier.predict_proba(images[new]), digits[new], 0.9).items():
        table.add_row(*row)
    Console().print(table)
    classifier.report(report, images[new], digits[new])
    typer.echo(f"Wrote the report to {printable(report)}")


def _backbone() -> object:
    """resnet18, or if it cannot be had, a network that passes the pixels through."""
    import torch

    from bayes_transfer.backbones.networks import BackboneUnavailableError, load_backbone

    try:
        load_backbone("resnet18")
    except BackboneUnavailableError:
        typer.echo("No network: resnet18 cannot be downloaded, so the pixels serve as features.")
    else:
        return "resnet18"

    class Pixels(torch.nn.Flatten):
        # Ink comes out as 1 and paper as 0.
        pretrained_cfg: ClassVar = {
            "input_size": (1, 8, 8),
            "mean": (1,),
            "std": (-1,),
            "crop_pct": 1,
        }

    return Pixels()
