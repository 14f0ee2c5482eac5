"""``bayes-transfer classify``."""

from __future__ import annotations

import os
import re
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import bayes_transfer as bt
from bayes_transfer.cli import options
from bayes_transfer.cli.counting import Counting, option
from bayes_transfer.cli.images import photos
from bayes_transfer.cli.options import BACKBONE_HELP, fitting, given, load_fit, read_prior
from bayes_transfer.cli.outputs import check_folder, check_outputs, save_fit, unused
from bayes_transfer.runtime import formats
from bayes_transfer.runtime.files import atomic_folder, printable

if TYPE_CHECKING:
    import pandas as pd

    from bayes_transfer.data.images.finding import ImageSet
    from bayes_transfer.fewshot.reading import Batch

_KINDS = ["FewShotClassifier"]
By = Annotated[
    str | None,
    option(help="Count by group: a table of file and group, or subfolders for those of NEW."),
]
Folders = Annotated[
    Path | None,
    option(help="Copy the images to accepted/CLASS and unsure/CLASS in this new folder."),
]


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
    out: options.Out = None,
    report: Annotated[Path | None, typer.Option(help="Also write an HTML report.")] = None,
    save: Annotated[
        Path | None, typer.Option(help="Also save the fit, to use as LABELLED later.")
    ] = None,
    keep_data: Annotated[
        bool | None,
        typer.Option(
            "--keep-data/--drop-data",
            help="Whether the file of --save holds thumbnails and file names.",
            show_default="only if a loaded fit has them",
        ),
    ] = None,
    prob: Annotated[float, typer.Option(help="The probability of intervals and sets.")] = 0.9,
    class_frequencies: Annotated[
        str | None,
        typer.Option(
            help="uniform, observed, batch (inferred from NEW), or a list such as cat=0.9,dog=0.1.",
            show_default="uniform",
        ),
    ] = None,
    by: By = None,
    sort_into: Folders = None,
    backbone: Annotated[str | None, fitting(BACKBONE_HELP, "dinov2-small")] = None,
    framing: Annotated[str | None, fitting("whole, or crop for the centre alone.", "whole")] = None,
    groups: Annotated[
        Path | None, fitting("A table of file and group, for bursts or occasions.", "none")
    ] = None,
    prior: Annotated[
        str | None,
        fitting("hierarchical, isotropic, or a saved prior's .nc file.", "hierarchical"),
    ] = None,
    inference: Annotated[str | None, fitting("nuts, hmc, laplace or map.", "auto")] = None,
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
    *,
    counting: Counting,
    reading: photos.Reading,
) -> None:
    """Classify and count new images from a few labelled ones, with credible intervals."""
    from bayes_transfer.data.table_files.writing import write_table
    from bayes_transfer.data.validation import probability

    probability("--prob", prob)
    audit, closed_set = counting.audit, counting.closed_set
    precision = counting.checked_precision(bool(sort_into), bool(audit))
    inputs = [labelled, *new, reading.labels, backbone, prior, audit, groups, by]
    outputs = {"--out": out, "--report": report, "--save": save} | counting.outputs
    check_outputs(outputs, inputs, _KINDS, formats.PHOTO_PREDICTIONS)
    if sort_into:
        check_folder("--sort-into", sort_into, filter(None, [labelled, *new, unlabelled]), outputs)
    shares = given(class_frequencies=class_frequencies and _parse_frequencies(class_frequencies))
    settings = given(
        backbone=backbone,
        prior=prior and read_prior(prior),
        inference=inference,
        framing=framing,
        draws=draws,
        random_state=seed,
    )
    listed = photos.find_all(new)
    faults = reading.faults(listed)
    images = listed.without(faults)
    if saved := labelled.is_file():
        refused = any((settings, unlabelled, environments, reading.labels, groups))
        classifier = load_fit(labelled, _KINDS, refused).set_params(**shares)
    else:
        group = reading.table(groups) if groups else None
        examples = reading.labelled(labelled)
        pool = photos.find_all([unlabelled]) if unlabelled else None
        pool = pool and pool.without(reading.faults(pool))
        classifier = bt.FewShotClassifier(**{"random_state": 0, **settings, **shares})
        classifier._check_parameters()
    out = outputs["--out"] = out or unused(options.OUT, "--out")
    check_outputs(outputs, [], _KINDS, formats.PHOTO_PREDICTIONS)
    checked = audit and reading.by_file(audit, images, "audit", optional=True, strict=True)
    split = None if by is None else _groups(by, images, reading)
    if not saved:
        # One pass over both folders names every unreadable file at once, and fills the cache.
        reader = classifier._new_reader(examples)
        reader.read([*examples.sources, *images.sources])
        environment = "subfolders" if environments else None
        classifier.fit(examples, group=group, unlabelled=pool, environment=environment)
        _show_findings(classifier, environments)
    if save:
        save_fit(classifier, save, keep_data)

    batch = classifier._read_batch(images, checked, split, scored=by != "subfolders")
    table, accepted = _table(classifier, batch, prob), None
    if batch.audit or closed_set or sort_into or counting.precision:
        accepted = classifier.accept(batch, precision, closed_set=closed_set).to_numpy()
        table.insert(table.columns.get_loc("novelty") + 1, "accepted", accepted)
    write_table(
        photos.with_faults(listed, faults, table) if reading.skip_unreadable else table, out
    )
    count = f"{len(images)} image{'s' * (len(images) != 1)}"
    typer.echo(f"Classified {count} into {len(classifier.classes_)} classes: {printable(out)}")
    counting.show(labels := classifier._labels(batch), batch.group, prob)
    if (batch.truth >= 0).any():
        typer.echo(classifier._report(batch, prob).evidence().verdict()[1])
    if accepted is not None:
        typer.echo(f"{accepted.sum()} can go unchecked at a precision of {precision:g}.")
    counting.write_sheet(labels, batch.group, "image")
    if sort_into:
        _copy_into_folders(images, table, sort_into)
    if report:
        classifier.report(report, batch, prob=prob, precision=precision, closed_set=closed_set)
        typer.echo(f"Wrote the report to {printable(report)}")


def _show_findings(classifier: bt.FewShotClassifier, environments: bool) -> None:
    if environments:
        sizes = classifier.shortcuts_.sizes
        typer.echo(f"Found {sizes['shortcut']} shortcut(s) in {sizes['environment']} environments.")
    for name, row in classifier.check_labels().query("flagged").iterrows():
        typer.echo(f"Check the label of {name}: it looks more like {row['suggested']}.")


def _table(classifier: bt.FewShotClassifier, batch: Batch, prob: float) -> pd.DataFrame:
    import numpy as np
    import pandas as pd

    from bayes_transfer.diagnostics.calibration import credible_sets

    interval = classifier.predict_interval(batch, prob).rename(mean="probability")
    parts = {str(part): values.to_numpy() for part, values in interval.items()}
    names, mean = classifier.classes_.astype(str), parts["probability"]
    best, order = mean.argmax(axis=1), np.argsort(-mean, axis=1, kind="stable")
    sizes = credible_sets(mean, prob).sum(axis=1)
    table = {
        "image": batch.samples,
        "prediction": names[best],
        **{part: values[np.arange(len(best)), best] for part, values in parts.items()},
        "credible_set": [
            " | ".join(names[row[:size]]) for row, size in zip(order, sizes, strict=True)
        ],
        "novelty": classifier.novelty_score(batch).to_numpy(),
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


def _groups(by: str, images: ImageSet, reading: photos.Reading) -> dict[Path, object]:
    if by != "subfolders":
        return reading.by_file(Path(by), images, "by")
    files = [file.absolute() for file in images.files]
    top = os.path.commonpath([file.parent for file in files])
    return {file: next(iter(file.parent.relative_to(top).parts), None) for file in files}


def _copy_into_folders(images: ImageSet, results: pd.DataFrame, folder: Path) -> None:
    """A copy keeps its subfolders, so that no two share a name."""
    classes = {
        name: re.sub(r'[<>:"/\\|?*\0-\x1f]|[. ]$|^$', "_", name) for name in results["prediction"]
    }
    with atomic_folder(folder) as scratch:
        for source, name, row in zip(images.files, images.names, results.itertuples(), strict=True):
            parts = [part for part in Path(name).parts if part not in ("..", Path(name).anchor)]
            place = scratch.joinpath(
                "accepted" if row.accepted else "unsure", classes[row.prediction], *parts
            )
            place.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, place)
    typer.echo(f"Copied the images into {printable(folder)}")
