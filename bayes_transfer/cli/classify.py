"""``bayes-transfer classify``."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import bayes_transfer as bt
from bayes_transfer.cli import photos, tables
from bayes_transfer.cli.messages import plain_messages
from bayes_transfer.cli.options import (
    BACKBONE_HELP,
    fitting,
    given,
    load_fit,
    read_prior,
)
from bayes_transfer.cli.outputs import check_outputs, save_fit, unused
from bayes_transfer.runtime.files import printable

if TYPE_CHECKING:
    import pandas as pd

    from bayes_transfer.data.images.finding import ImageSet

_KINDS = ["FewShotClassifier"]


def classify(
    labelled: Annotated[
        Path,
        typer.Argument(
            help="A folder with one subfolder of images per class, or a fit written by --save."
        ),
    ],
    new: Annotated[
        list[Path], typer.Argument(help="The images to classify: a folder, a pattern or files.")
    ],
    labels: photos.Labels = None,
    skip_unreadable: photos.SkipUnreadable = False,
    out: tables.Out = None,
    report: Annotated[Path | None, typer.Option(help="Also write an HTML report.")] = None,
    save: Annotated[
        Path | None, typer.Option(help="Also save the fit, to use as LABELLED later.")
    ] = None,
    keep_data: Annotated[
        bool,
        typer.Option("--keep-data", help="Keep thumbnails and file names in the file of --save."),
    ] = False,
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
    encoding: tables.Encoding = None,
    separator: tables.Separator = None,
    sheet: tables.Sheet = None,
) -> None:
    """Classify new images from a few labelled ones, with credible intervals."""
    with plain_messages():
        from bayes_transfer.data.tables.writing import write_table
        from bayes_transfer.data.validation import probability

        probability("--prob", prob)
        inputs = [labelled, *new, labels, backbone, prior]
        outputs = {"--out": out, "--report": report, "--save": save}
        check_outputs(outputs, inputs, _KINDS)
        settings = given(
            backbone=backbone,
            prior=prior and read_prior(prior),
            inference=inference,
            class_frequencies=class_frequencies and _parse_frequencies(class_frequencies),
            draws=draws,
            random_state=seed,
        )
        listed = photos.find_all(new)
        faults = listed.faults() if skip_unreadable else {}
        images = listed.without(faults)
        if saved := labelled.is_file():
            refused = any((settings, unlabelled, environments, labels))
            classifier: Any = load_fit(labelled, _KINDS, refused)
        else:
            reading = given(encoding=encoding, separator=separator, sheet=sheet)
            examples = photos.read_labelled(labelled, labels, skip_unreadable, reading)
            pool = photos.find_all([unlabelled]) if unlabelled else None
            pool = pool.without(pool.faults()) if pool and skip_unreadable else pool
            classifier = bt.FewShotClassifier(**{"random_state": 0, **settings})
            classifier._check_parameters()
        out = outputs["--out"] = out or unused(tables.OUT, "--out")
        check_outputs(outputs, [], _KINDS)
        if not saved:
            # One pass over both folders names every unreadable file at once, and fills the cache.
            bt.extract_features([*examples.sources, *images.sources], classifier.backbone)
            _fit(classifier, examples, pool, environments)
        if save:
            save_fit(classifier, save, keep_data)

        table = _table(classifier, images, prob)
        write_table(photos.with_faults(listed, faults, table) if skip_unreadable else table, out)
        count = f"{len(images)} image{'s' * (len(images) != 1)}"
        typer.echo(f"Classified {count} into {len(classifier.classes_)} classes: {printable(out)}")
        if report:
            classifier.report(report, images, prob=prob)
            typer.echo(f"Wrote the report to {printable(report)}")


def _fit(classifier: Any, examples: ImageSet, pool: ImageSet | None, environments: bool) -> None:
    classifier.fit(examples, unlabelled=pool, environment="subfolders" if environments else None)
    if environments:
        sizes = classifier.shortcuts_.sizes
        typer.echo(f"Found {sizes['shortcut']} shortcut(s) in {sizes['environment']} environments.")
    for name, row in classifier.check_labels().query("flagged").iterrows():
        typer.echo(f"Check the label of {name}: it looks more like {row['suggested']}.")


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
