"""The studies of chapter 4: on CIFAR-100, and on a user's copy of miniImageNet."""

import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import typer
from matplotlib.figure import Figure

import bayes_transfer as bt
from bayes_transfer.data.images.finding import find_images
from bayes_transfer.fewshot import GaussianPrior, LaplacePrior, MixturePrior, OnlineClassifier

app = typer.Typer()
SHOTS = (1, 5, 10)
# Section B.1 and Table B.3 of the thesis. The latter is the split of Ravi and Larochelle (2017).
CIFAR_NEW = (8, 11, 12, 20, 23, 26, 29, 30, 31, 33, 37, 39, 41, 47, 57, 68, 71, 72, 81, 84)
MINI_IMAGENET_NEW = (
    *("n01930112", "n01981276", "n02099601", "n02110063", "n02110341", "n02116738", "n02129165"),
    *("n02219486", "n02443484", "n02871525", "n03127925", "n03146219", "n03272010", "n03544143"),
    *("n03775546", "n04146614", "n04149813", "n04418357", "n04522168", "n07613480"),
)
BASELINES = ["logistic-variance", "logistic-cv", "logistic-unregularised", "nearest-neighbour"]


def show(results):
    """Per method and number of shots: accuracy with its 95% interval, NLL and ECE."""
    for name in results["classifier"].values:
        cells = []
        for shots in results["shots"].values:
            own = results.sel(classifier=name, shots=shots)
            mean, lower, _ = 100 * own["accuracy"].values
            cells.append(
                f"{mean:.1f} ± {mean - lower:.1f}, {own['nll'][0]:.2f}, {own['ece'][0]:.3f}"
            )
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


def online(network, old, new, episodes):
    """Figure 4.8: accuracy on old, new and all classes. ``old`` and ``new`` are rows and labels."""
    weights, (rows, labels) = bt.fewshot.softmax_weights(network), new
    before = np.mean(network.classes_[(old[0] @ weights.T).argmax(axis=1)] == old[1])
    print(f"Accuracy on the old classes before any is added: {before:.1%}")
    tested = len(old[1]) // len(network.classes_)
    base = {"base_weights": weights, "base_classes": network.classes_, "inference": "map"}
    flat = GaussianPrior().fit(1000 * (weights - weights.mean(axis=0)))
    variants = {"default": {}, "new_share=0.5": {"new_share": 0.5}, "flat prior": {"prior": flat}}
    for name, settings in variants.items():
        rng, cells = np.random.default_rng(0), []
        for shots in SHOTS:
            tables = []
            for _ in range(episodes):
                classes = rng.permutation(np.unique(labels))[:5]
                own = np.array([rng.permutation(np.flatnonzero(labels == c)) for c in classes])
                labelled, test = own[:, :shots].ravel(), own[:, -tested:].ravel()
                clf = OnlineClassifier(None, **settings, **base).fit(
                    rows[labelled], labels[labelled]
                )
                tables.append(clf.accuracy(np.r_[old[0], rows[test]], np.r_[old[1], labels[test]]))
            means = 100 * np.mean([table["accuracy"] for table in tables], axis=0)
            cells.append(" / ".join(f"{mean:.1f}" for mean in means))
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


@app.command()
def cifar(images: Path, folder: Path, epochs: int = 30, episodes: int = 600, sampled: int = 30):
    """Train on 130 images of each base class, then redo Table 4.3 and Figures 4.3, 4.4 and 4.8.

    FOLDER gets the network, from which a run resumes, and the figures. NUTS runs on the first
    `sampled` episodes' worth, at 1 and 5 shots.
    """
    folder.mkdir(parents=True, exist_ok=True)
    parts = [np.load(images / f"cifar100-{name}.npz") for name in ("train-50", "test")]
    pixels, y, coarse = (
        np.concatenate([p[k] for p in parts]) for k in ("images", "labels", "coarse_labels")
    )
    rank, is_new = pd.Series(y).groupby(y).cumcount().to_numpy(), np.isin(y, CIFAR_NEW)
    trained, tested = ~is_new & (rank < 130), ~is_new & (rank >= 130)
    network = bt.fewshot.train_backbone(
        pixels[trained],
        y[trained],
        size=32,
        epochs=epochs,
        checkpoint=folder / "vgg.nc",
        random_state=0,
    )
    old, new = (
        (bt.extract_features(pixels[rows], network).values, y[rows]) for rows in (tested, is_new)
    )
    weights = bt.fewshot.softmax_weights(network)
    groups = parts[0]["coarse_class_names"][[coarse[y == c][0] for c in network.classes_]]
    print(bt.fewshot.compare_priors(weights, superclasses=groups, random_state=0).round(1))

    priors = {
        "Gaussian, isotropic": GaussianPrior(),
        "Gaussian, full, MAP": GaussianPrior("full", "map"),
        "Gaussian, full, integrated": GaussianPrior("full", "integrated"),
        "Mixture of superclasses": MixturePrior("superclasses"),
        "Mixture of 3, isotropic": MixturePrior(3),
        "Mixture of 10, isotropic": MixturePrior(10),
        "Laplace, diagonal": LaplacePrior(),
    }
    priors = {name: prior.fit(weights, groups) for name, prior in priors.items()}
    methods = priors | {name: name for name in [*BASELINES, "hierarchical"]}
    options = {"backbone": network, "random_state": 0}
    results = bt.fewshot.evaluate(*new, methods, shots=SHOTS, episodes=episodes, **options)
    show(results)
    bt.fewshot.plot_evaluation(results, Figure()).savefig(folder / "episodes.png")

    rows = np.concatenate([np.flatnonzero(new[1] == c)[:10] for c in CIFAR_NEW[::2]])
    clf = bt.FewShotClassifier(network, prior=priors["Gaussian, isotropic"], inference="map")
    clf.fit(new[0][rows], parts[0]["class_names"][new[1][rows]])
    bt.fewshot.plot_weights(clf).figure.savefig(folder / "weights.png")
    with warnings.catch_warnings(action="ignore", category=bt.ConvergenceWarning):
        online(network, old, new, episodes // 6)

    chosen = {name: priors[name] for name in priors if "full" in name or "Laplace" in name}
    for inference in ("map", "nuts"):
        fits = {
            f"{name}, {inference}": bt.FewShotClassifier(
                prior=prior, inference=inference, draws=250
            )
            for name, prior in chosen.items()
        }
        show(bt.fewshot.evaluate(*new, fits, shots=SHOTS[:2], episodes=sampled, **options))


@app.command()
def mini_imagenet(
    images: Path,
    folder: Path,
    architecture: str = "resnet34",
    epochs: int = 100,
    episodes: int = 600,
):
    """Table 4.4. IMAGES has a subfolder per class, named by its synset, such as n01532829."""
    found = find_images(images, labelled=True)
    if missing := sorted(set(MINI_IMAGENET_NEW) - set(found.labels)):
        raise typer.BadParameter(
            f"{images} lacks the test classes {missing}. Add their subfolders."
        )
    folder.mkdir(parents=True, exist_ok=True)
    paths, new = np.array(found.sources), np.isin(found.labels, MINI_IMAGENET_NEW)
    network = bt.fewshot.train_backbone(
        list(paths[~new]),
        found.labels[~new],
        architecture=architecture,
        epochs=epochs,
        checkpoint=folder / f"{architecture}.nc",
        random_state=0,
    )
    methods = ["isotropic", *BASELINES, "hierarchical"]
    options = {"backbone": network, "shots": SHOTS, "episodes": episodes, "random_state": 0}
    results = bt.fewshot.evaluate(list(paths[new]), found.labels[new], methods, **options)
    show(results)
    print("The thesis's isotropic prior reached 56.3, 73.9 and 78.5%.")
    bt.fewshot.plot_evaluation(results, Figure()).savefig(folder / "episodes.png")


if __name__ == "__main__":
    app()
