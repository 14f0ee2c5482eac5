"""``bayes-transfer classify``."""

from __future__ import annotations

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
from bayes_transfer.cli.texts import Texts
from bayes_transfer.runtime import formats
from bayes_transfer.runtime.files import atomic_folder, printable

if TYPE_CHECKING:
    import pandas as pd

    from bayes_transfer.data.images.finding import ImageSet
    from bayes_transfer.fewshot.reading import Batch

_BACKBONES = f"{BACKBONE_HELP} For texts: minilm, mpnet, multilingual, or a model's name or folder."
_TABLES = (".csv", ".tsv", ".xlsx", ".xls", ".ods", ".parquet")
_KINDS = ["FewShotClassifier"]
By = Annotated[
    str | None,
    option(help="Count by group: a table of file and group, subfolders, or a column of NEW."),
]
Folders = Annotated[
    Path | None,
    option(help="Copy the images to accepted/CLASS and unsure/CLASS in this new folder."),
]


def classify(
    labelled: Annotated[
        Path,
        typer.Argument(
            help="A folder with one subfolder of images per class, a table of labelled texts, or a "
            "fit written by --save."
        ),
    ],
    new: Annotated[
        list[Path], typer.Argument(help="What to classify: a folder, a pattern, files, or a table.")
    ],
    text: Annotated[str | None, typer.Option(help="The tables' column of texts.")] = None,
    label: Annotated[
        str | None, fitting("The labelled table's column of classes.", "label")
    ] = None,
    out: options.Out = None,
    report: Annotated[Path | None, typer.Option(help="Also write an HTML report.")] = None,
    save: Annotated[
        Path | None, typer.Option(help="Also save the fit, to use as LABELLED later.")
    ] = None,
    keep_data: Annotated[
        bool | None,
        typer.Option(
            "--keep-data/--drop-data",
            help="Whether the file of --save holds thumbnails, file names and texts.",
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
    backbone: Annotated[str | None, fitting(_BACKBONES, "dinov2-small, or minilm")] = None,
    descriptions: Annotated[
        str | None, fitting("names, or a table with the columns class and description.", "none")
    ] = None,
    framing: Annotated[str | None, fitting("whole, or crop for the centre alone.", "whole")] = None,
    groups: Annotated[
        str | None, fitting("Bursts or occasions: a table of file and group, or a column.", "none")
    ] = None,
    prior: Annotated[
        str | None,
        fitting("hierarchical, isotropic, or a saved prior's .nc file.", "hierarchical"),
    ] = None,
    inference: Annotated[str | None, fitting("nuts, hmc, laplace or map.", "auto")] = None,
    draws: Annotated[int | None, fitting("Draws per chain.", "1000")] = None,
    seed: Annotated[int | None, fitting("The random seed.", "0")] = None,
    unlabelled: Annotated[
        Path | None, fitting("Unlabelled samples to learn from, such as NEW.", "none")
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
    """Classify and count new images or texts from a few labelled ones, with credible intervals."""
    from bayes_transfer.data.table_files.writing import write_table
    from bayes_transfer.data.validation import probability

    probability("--prob", prob)
    audit, closed_set = counting.audit, counting.closed_set
    precision = counting.checked_precision(bool(sort_into), bool(audit))
    inputs = [labelled, *new, reading.labels, backbone, prior, audit, groups, by, descriptions]
    outputs = {"--out": out, "--report": report, "--save": save} | counting.outputs
    kind = formats.TEXT_PREDICTIONS if text else formats.PHOTO_PREDICTIONS
    check_outputs(outputs, [*inputs, unlabelled], _KINDS, kind)
    if not text and (label or new[0].suffix.lower() in _TABLES):
        raise ValueError("Name the tables' columns, as in --text answer --label topic.")
    if text and any((sort_into, environments, reading.labels, reading.skip_unreadable, framing)):
        raise ValueError(
            "--sort-into, --environments, --labels, --skip-unreadable and --framing are for "
            "images. Leave them out beside --text."
        )
    if sort_into:
        check_folder("--sort-into", sort_into, filter(None, [labelled, *new, unlabelled]), outputs)
    shares = given(class_frequencies=class_frequencies and _parse_frequencies(class_frequencies))
    settings = given(
        backbone=backbone,
        descriptions=descriptions and _read_descriptions(descriptions, reading),
        prior=prior and read_prior(prior),
        inference=inference,
        framing=framing,
        draws=draws,
        random_state=seed,
    )
    how = {name: getattr(reading, name) for name in ("encoding", "separator", "sheet")}
    source = Texts(new, text, label, by, **how) if text else photos.Photos(new, reading)
    if saved := labelled.is_file() and (
        not text or formats.format_by_content(labelled) == formats.FIT
    ):
        refused = any((settings, unlabelled, environments, reading.labels, groups))
        classifier = load_fit(labelled, _KINDS, refused).set_params(**shares)
    else:
        examples = source.examples(labelled, groups, unlabelled)
        usual = given(random_state=0, backbone="minilm" if text else None)
        classifier = bt.FewShotClassifier(**usual | settings | shares)
        classifier._check_parameters()
    out = outputs["--out"] = out or unused(options.OUT, "--out")
    check_outputs(outputs, [], _KINDS, kind)
    checked, split = audit and source.audit(audit), None if by is None else source.groups(by)
    if not saved:
        if not text:  # One pass over both folders names every unreadable file at once.
            reader = classifier._new_reader(examples["X"])
            reader.read([*examples["X"].sources, *source.samples.sources])
        classifier.fit(**examples, environment="subfolders" if environments else None)
        _show_findings(classifier, environments)
    if save:
        save_fit(classifier, save, keep_data)

    batch = classifier._read_batch(source.samples, checked, split, scored=by != "subfolders")
    table, accepted = _table(classifier, batch, prob), None
    if batch.audit or closed_set or sort_into or counting.precision:
        accepted = classifier.accept(batch, precision, closed_set=closed_set).to_numpy()
        table.insert(table.columns.get_loc("novelty") + 1, "accepted", accepted)
    write_table(source.beside(table, out), out)
    count = f"{len(batch)} {source.unit}{'s' * (len(batch) != 1)}"
    typer.echo(f"Classified {count} into {len(classifier.classes_)} classes: {printable(out)}")
    counting.show(labels := classifier._labels(batch), batch.group, prob)
    if (batch.truth >= 0).any() and (evidence := classifier._report(batch, prob).evidence()):
        typer.echo(evidence.verdict()[1])
    if accepted is not None:
        typer.echo(f"{accepted.sum()} can go unchecked at a precision of {precision:g}.")
    counting.write_sheet(labels, batch.group, source.sheet)
    if sort_into and isinstance(source, photos.Photos):
        _copy_into_folders(source.samples, table, sort_into)
    if report:
        classifier.report(report, batch, prob=prob, precision=precision, closed_set=closed_set)
        typer.echo(f"Wrote the report to {printable(report)}")


def _show_findings(classifier: bt.FewShotClassifier, environments: bool) -> None:
    if environments:
        sizes = classifier.shortcuts_.sizes
        typer.echo(f"Found {sizes['shortcut']} shortcut(s) in {sizes['environment']} environments.")
    for name, row in classifier.check_labels().query("flagged").iterrows():
        name = name if isinstance(name, str) else f"row {name}"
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


def _read_descriptions(given: str, reading: photos.Reading) -> str | dict[str, list[str]]:
    from bayes_transfer.data.table_files.reading import TableFile

    if given == "names":
        return given
    names = ["class", "description"]
    table = TableFile.open(given, names, encoding=reading.encoding).table(names, text=names)
    return table.groupby("class", dropna=False)["description"].agg(list).to_dict()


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
