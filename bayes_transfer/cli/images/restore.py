"""``bayes-transfer restore``."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Annotated

import typer

import bayes_transfer as bt
from bayes_transfer.cli.images import photos
from bayes_transfer.cli.options import fitting, given, load_fit
from bayes_transfer.cli.outputs import check_folder, check_outputs, save_fit, save_plot
from bayes_transfer.runtime.files import atomic_folder, printable


def restore(
    clean: Annotated[
        Path, typer.Argument(help="A folder of clean images, or a fit written by --save.")
    ],
    distorted: Annotated[Path, typer.Argument(help="A folder of distorted images of that size.")],
    out: Annotated[
        Path, typer.Option(help="A new folder for the restored images and experts.csv.")
    ] = Path("restored"),
    save: Annotated[
        Path | None, typer.Option(help="Also save the fit, to use as CLEAN later.")
    ] = None,
    plot: Annotated[Path | None, typer.Option(help="Also write a before-and-after plot.")] = None,
    steps: Annotated[
        int, typer.Option(min=1, help="The most experts to apply in turn to one image.")
    ] = 1,
    skip_unreadable: photos.SkipUnreadable = False,
    experts: Annotated[int | None, fitting("The number of experts.", "as needed")] = None,
    iterations: Annotated[int | None, fitting("The length of training.", "800")] = None,
    checkpoint: Annotated[
        Path | None, fitting("A file to write during training, and to resume from.", "none")
    ] = None,
    seed: Annotated[int | None, fitting("The random seed.", "0")] = None,
) -> None:
    """Undo unknown distortions in a folder of images, given unpaired clean ones."""
    files = {"--save": save, "--plot": plot, "--checkpoint": checkpoint}
    check_outputs(files, [clean, distorted, out], ["CompetingExperts"])
    check_folder("--out", out, [clean, distorted], files)
    settings = given(n_experts=experts, n_iterations=iterations, random_state=seed)

    import pandas as pd
    from PIL import Image

    from bayes_transfer.data.images.finding import find_images
    from bayes_transfer.data.table_files.writing import write_table
    from bayes_transfer.runtime.progress import progress

    listed = find_images(distorted)
    faults = listed.faults() if skip_unreadable else {}
    images = listed.without(faults)
    if clean.is_file():
        fit = load_fit(clean, ["CompetingExperts"], refused=bool(settings or checkpoint))
    else:
        fit = bt.mechanisms.CompetingExperts(**{"random_state": 0, **settings})
        examples = find_images(clean)
        examples = examples.without(examples.faults() if skip_unreadable else {})
        fit.fit(examples, images, checkpoint=checkpoint)
        typer.echo(fit.summary().round(2).to_string())
    if save:
        save_fit(fit, save, keep_data=None)

    names = _png_names([printable(distorted.name)] if distorted.is_file() else images.names)
    pixels = fit._read(images)
    table = pd.DataFrame({"image": images.names, "restored": names})
    if steps == 1:
        chances = fit.predict_proba(pixels)
        table = table.assign(expert=chances.argmax(1), probability=chances.max(1).round(6))
    if skip_unreadable:
        table = photos.with_faults(listed, faults, table)
    restored = fit.transform(pixels, steps=steps)
    with atomic_folder(out) as folder:
        for name, image in zip(progress(names, "Writing", "image", True), restored, strict=True):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(folder / name)
        write_table(table, folder / "experts.csv")
    typer.echo(f"Restored {len(names)} image{'s' * (len(names) != 1)}: {printable(out)}")
    if plot:
        import matplotlib

        matplotlib.use("agg")
        save_plot(fit.plot_examples(pixels), plot)


def _png_names(names: Iterable[str]) -> list[str]:
    """Each name with the suffix .png, and with a number where two would be the same file."""
    taken: Counter[str] = Counter()
    result = []
    for name in names:
        stem = chosen = str(PurePosixPath(name).with_suffix(""))
        while taken[chosen.casefold()]:
            taken[stem.casefold()] += 1
            chosen = f"{stem}-{taken[stem.casefold()]}"
        taken[chosen.casefold()] += 1
        result.append(f"{chosen}.png")
    return result
