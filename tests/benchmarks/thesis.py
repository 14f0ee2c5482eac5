"""The studies of chapter 4: on CIFAR-100, and on a user's copy of miniImageNet."""

import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import typer
from matplotlib.figure import Figure

import bayes_transfer as bt
from bayes_transfer.backbones.features import softmax_layer
from bayes_transfer.data.images.finding import find_images
from bayes_transfer.fewshot import GaussianPrior, LaplacePrior, MixturePrior, OnlineClassifier
from tests.benchmarks.beyond import old_classes
from tests.benchmarks.episodes import scoring_features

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


def literal(prior, inference="map", **settings):
    return bt.FewShotClassifier(None, prior=prior, literal=True, inference=inference, **settings)


def sweep(weights, new, episodes, path):
    """Figure 4.7: logistic regression over its constant, which is the weights' prior variance."""
    white, constants = (weights - weights.mean(axis=0)) / weights.std(), np.logspace(-5, 3, 17)
    methods = {f"{c:g}": literal(GaussianPrior().fit(white * c**0.5)) for c in constants}
    marked = {
        "variance of the base weights": (literal(GaussianPrior().fit(weights)), "^"),
        "cross-validated": ("logistic-cv", "s"),
        "inferred scale": (GaussianPrior().fit(weights), "*"),
    }
    methods |= {name: method for name, (method, _) in marked.items()}
    options = {"backbone": None, "shots": SHOTS, "episodes": episodes, "random_state": 0}
    results = bt.fewshot.evaluate(*new, methods, **options)
    show(results.sel(classifier=[*marked]))
    figure, means = Figure((9, 3.6), layout="constrained"), results.sel(estimate="mean")
    for ax, measure in zip(figure.subplots(1, 2), ("ece", "nll"), strict=True):
        for colour, shots in enumerate(SHOTS):
            own = means.sel(shots=shots)
            x, y = 100 * own["accuracy"], own[measure]
            ax.plot(x[: len(constants)], y[: len(constants)], ".-", label=f"{shots} shot(s)")
            for name, (_, marker) in marked.items():
                point, label = (x.loc[name], y.loc[name]), None if colour else name
                ax.plot(*point, marker, color="black", markersize=7, label=label)
        ax.set(xlabel="Accuracy, %", ylabel=measure.upper())
    figure.legend(*ax.get_legend_handles_labels(), loc="outside right upper", frameon=False)
    figure.savefig(path, dpi=130)


def online(layer, old, new, episodes, path):
    """Figure 4.8: accuracy on old, new and all classes. ``old`` and ``new`` are rows and labels."""
    weights, (rows, labels) = layer.weights, (new[0], np.char.add("new ", new[1].astype(str)))
    centred = weights - weights.mean(axis=0)
    base = {"base_weights": weights, "base_bias": layer.bias, "base_classes": layer.classes}
    ridge = GaussianPrior().fit(2**0.5 * centred)

    def beside_old(**settings):
        return lambda *task: (
            OnlineClassifier(None, **base, **settings, inference="map").fit(*task).predict
        )

    def only_new(X, y):
        clf = literal(ridge).fit(X, y)
        every = np.r_[weights, clf.weights_[0]]
        bias = np.r_[layer.bias, np.full(len(clf.classes_), layer.bias.mean())]
        return lambda Z: np.r_[layer.classes, clf.classes_][(Z @ every.T + bias).argmax(axis=1)]

    arms = {
        "Gaussian, isotropic": beside_old(literal=True),
        "Logistic, twice the variance": beside_old(literal=True, prior=ridge),
        "The same, fitted to the new alone": only_new,
        "Logistic, unregularised": beside_old(
            literal=True, prior=GaussianPrior().fit(1000 * centred)
        ),
        "Centred on the examples (default)": beside_old(),
    }
    figure = Figure((10, 3.2), layout="constrained")
    axes, share = figure.subplots(1, 3, sharey=True), 5 / (5 + len(weights))
    for name, fit in arms.items():
        rng, scores = np.random.default_rng(0), np.zeros((len(SHOTS), 2))
        for row, _ in np.ndindex(len(SHOTS), episodes):
            classes = rng.permutation(np.unique(labels))[:5]
            own = np.array([rng.permutation(np.flatnonzero(labels == c)) for c in classes])
            labelled, test = own[:, : SHOTS[row]].ravel(), own[:, -15:].ravel()
            predict = fit(rows[labelled], labels[labelled])
            hits = predict(old[0]) == old[1].astype(str), predict(rows[test]) == labels[test]
            scores[row] += [100 * hit.mean() / episodes for hit in hits]
        print(f"| {name} |", " | ".join(f"{a:.0f} / {b:.0f}" for a, b in scores), "|", flush=True)
        for ax, values in zip(axes, [*scores.T, scores @ [1 - share, share]], strict=True):
            ax.plot(SHOTS, values, "o-", label=name)
    for ax, title in zip(axes, ("Old classes", "New classes", "All classes"), strict=True):
        ax.set(title=title, xlabel="Shots", xticks=SHOTS)
    axes[0].set_ylabel("Accuracy, %")
    figure.legend(*ax.get_legend_handles_labels(), loc="outside right upper", frameon=False)
    figure.savefig(path, dpi=130)


@app.command()
def pretrained(images: Path, folder: Path, episodes: int = 100):
    """Figures 4.7 and 4.8 for CIFAR-100's classes beside those of resnet18, drawn into FOLDER."""
    folder.mkdir(parents=True, exist_ok=True)
    [data], layer = scoring_features(images, "resnet18", ["cifar100"]), softmax_layer("resnet18")
    new = data.X, data.labels
    sweep(layer.weights, new, episodes, folder / "figure-4.7.png")
    with warnings.catch_warnings(action="ignore", category=bt.ConvergenceWarning):
        online(layer, old_classes(images), new, episodes // 10, folder / "figure-4.8.png")


@app.command()
def cifar(images: Path, folder: Path, epochs: int = 30, episodes: int = 600, sampled: int = 30):
    """Train on 130 images of each base class, then redo Table 4.3 and Figures 4.3, 4.4, 4.7, 4.8.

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
    methods = {name: literal(prior) for name, prior in priors.items()}
    methods |= {name: name for name in [*BASELINES, "hierarchical"]}
    options = {"backbone": network, "random_state": 0}
    results = bt.fewshot.evaluate(*new, methods, shots=SHOTS, episodes=episodes, **options)
    show(results)
    bt.fewshot.plot_evaluation(results, Figure()).savefig(folder / "episodes.png")

    rows = np.concatenate([np.flatnonzero(new[1] == c)[:10] for c in CIFAR_NEW[::2]])
    clf = bt.FewShotClassifier(
        network, prior=priors["Gaussian, isotropic"], literal=True, inference="map"
    )
    clf.fit(new[0][rows], parts[0]["class_names"][new[1][rows]])
    bt.fewshot.plot_weights(clf).figure.savefig(folder / "weights.png")
    with warnings.catch_warnings(action="ignore", category=bt.ConvergenceWarning):
        online(softmax_layer(network), old, new, episodes // 6, folder / "figure-4.8.png")
    sweep(weights, new, episodes, folder / "figure-4.7.png")

    chosen = {name: priors[name] for name in priors if "full" in name or "Laplace" in name}
    for inference in ("map", "nuts"):
        fits = {
            f"{name}, {inference}": literal(prior, inference, draws=250)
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
    methods = {"isotropic": literal("isotropic")} | {
        name: name for name in [*BASELINES, "hierarchical"]
    }
    options = {"backbone": network, "shots": SHOTS, "episodes": episodes, "random_state": 0}
    results = bt.fewshot.evaluate(list(paths[new]), found.labels[new], methods, **options)
    show(results)
    print("The thesis's isotropic prior reached 56.3, 73.9 and 78.5%.")
    bt.fewshot.plot_evaluation(results, Figure()).savefig(folder / "episodes.png")


if __name__ == "__main__":
    app()
