"""``bayes-transfer classify``."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import bayes_transfer as bt
from bayes_transfer.cli.messages import plain_messages
from bayes_transfer.cli.options import (
    BACKBONE_HELP,
    check_outputs,
    fitting,
    given,
    load_fit,
    read_prior,
)
from bayes_transfer.runtime.files import printable

if TYPE_CHECKING:
    import pandas as pd


def classify(
    labelled: Annotated[
        Path,
        typer.Argument(
            help="A folder with one subfolder of images per class, or a fit written by --save."
        ),
    ],
    new: Annotated[Path, typer.Argument(help="A folder of images to classify, or one image.")],
    out: Annotated[Path, typer.Option(help="The CSV file to write.")] = Path("predictions.csv"),
    report: Annotated[Path | None, typer.Option(help="Also write an HTML report.")] = None,
    save: Annotated[
        Path | None, typer.Option(help="Also save the fit, to use as LABELLED later.")
    ] = None,
    prob: Annotated[float, typer.Option(help="The probability of intervals and sets.")] = 0.9,
    backbone: Annotated[str | None, fitting(BACKBONE_HELP, "resnet18")] = None,
    prior: Annotated[
        str | None,
        fitting("hierarchical, isotropic, or a saved prior's .nc file.", "hierarchical"),
    ] = None,
    inference: Annotated[str | None, fitting("nuts, laplace or map.", "nuts")] = None,
    class_frequencies: Annotated[
        str | None, fitting("uniform, observed, or a list such as cat=0.9,dog=0.1.", "uniform")
    ] = None,
    draws: Annotated[int | None, fitting("Draws per chain.", "1000")] = None,
    seed: Annotated[int | None, fitting("The random seed.", "0")] = None,
    unlabelled: Annotated[
        Path | None, fitting("A folder of unlabelled images to learn from, such as NEW.", "none")
    ] = None,
    environments: Annotated[
        bool,
        typer.Option(
            "--environments",
            help="LABELLED is laid out as class/environment/image: discount shortcuts that vary "
            "between the environments.",
            rich_help_panel="Fitting",
        ),
    ] = False,
) -> None:
    """Classify new images from a few labelled ones, with credible intervals."""
    with plain_messages():
        inputs = [labelled, new, *(Path(name) for name in (backbone, prior) if name)]
        check_outputs({"--out": out, "--report": report, "--save": save}, inputs)
        settings = given(
            backbone=backbone,
            prior=prior and read_prior(prior),
            inference=inference,
            class_frequencies=class_frequencies and _parse_frequencies(class_frequencies),
            draws=draws,
            random_state=seed,
            unlabelled=unlabelled,
            environment="subfolders" if environments else None,
        )
        _run(labelled, new, out, report, save, prob, settings)


def _run(
    labelled: Path,
    new: Path,
    out: Path,
    report: Path | None,
    save: Path | None,
    prob: float,
    settings: dict[str, Any],
) -> None:
    from bayes_transfer.data.images.finding import find_images
    from bayes_transfer.data.tables.writing import write_csv
    from bayes_transfer.data.validation import probability

    probability("--prob", prob)
    images = find_images(new)
    if labelled.is_file():
        classifier = load_fit(labelled, ["FewShotClassifier"], refused=bool(settings))
    else:
        examples = find_images(labelled, labelled=True)
        pool = find_images(settings.pop("unlabelled")) if "unlabelled" in settings else None
        environment = settings.pop("environment", None)
        classifier = bt.FewShotClassifier(**{"random_state": 0, **settings})
        classifier._check_parameters()
        # One pass over both folders names every unreadable file at once, and fills the cache.
        bt.extract_features([*examples.sources, *images.sources], classifier.backbone)
        classifier.fit(examples, unlabelled=pool, environment=environment)
        if environment:
            sizes = classifier.shortcuts_.sizes
            typer.echo(
                f"Found {sizes['shortcut']} shortcut(s) in {sizes['environment']} environments."
            )
        for name, row in classifier.check_labels().query("flagged").iterrows():
            typer.echo(f"Check the label of {name}: it looks more like {row['suggested']}.")
    if save:
        classifier.save(save)
        typer.echo(f"Saved the fit to {printable(save)}")

    write_csv(_table(classifier, images, prob), out)
    count = f"{len(images)} image{'s' * (len(images) != 1)}"
    typer.echo(f"Classified {count} into {len(classifier.classes_)} classes: {printable(out)}")
    if report:
        classifier.report(report, images, prob=prob)
        typer.echo(f"Wrote the report to {printable(report)}")


def _table(classifier: bt.FewShotClassifier, images: Any, prob: float) -> pd.DataFrame:
    import numpy as np
    import pandas as pd

    from bayes_transfer.diagnostics.calibration import credible_sets

    features = classifier._read(images)
    interval = classifier.predict_interval(features, prob)
    names, mean = classifier.classes_.astype(str), interval["mean"].to_numpy()
    parts = {
        "probability": mean,
        "lower": interval["lower"].to_numpy(),
        "upper": interval["upper"].to_numpy(),
    }
    best, order = mean.argmax(axis=1), np.argsort(-mean, axis=1, kind="stable")
    sizes = credible_sets(mean, prob).sum(axis=1)
    table = {
        "image": interval["sample"].to_numpy(),
        "prediction": names[best],
        **{part: values[np.arange(len(best)), best] for part, values in parts.items()},
        "credible_set": [
            " | ".join(names[row[:size]]) for row, size in zip(order, sizes, strict=True)
        ],
        "novelty": classifier.novelty_score(features).to_numpy(),
        **{
            f"{part}_{name}": values[:, i]
            for i, name in enumerate(names)
            for part, values in parts.items()
        },
    }
    return pd.DataFrame(table).round(6)


def _parse_frequencies(text: str) -> str | dict[str, float]:
    if "=" not in text:
        return text
    frequencies = {}
    for pair in text.split(","):
        name, _, number = (part.strip() for part in pair.rpartition("="))
        try:
            if name in frequencies or not name:
                raise ValueError(name)
            frequencies[name] = float(number)
        except ValueError:
            raise ValueError(
                f"Cannot read {pair!r} in --class-frequencies. Name each class once, with a "
                "decimal point in its number, as in cat=0.9,dog=0.1."
            ) from None
    return frequencies
