"""Redraw the thesis's Figures 3.2 and 3.4 to 3.7."""

from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from tests.benchmarks.invariance_thesis import experiments

STYLES = {
    "pooled": ("#d55e00", "s"),
    "true causes": ("#0072b2", "o"),
    "Algorithm 1": ("#009e73", "^"),
    "Algorithm 2": ("#cc79a7", "v"),
    "mean": ("0.45", "x"),
    "mSDA": ("#e69f00", "D"),
    "DICA": ("#56b4e9", "P"),
}


def canvas(panels=1, width=5.5, **options):
    figure = Figure((width * panels, 4), layout="constrained")
    axes = figure.subplots(1, panels, squeeze=False, **options)[0]
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
    return figure, axes


def draw_means(ax, table, by):
    """Each method's mean log error with its 95% confidence interval."""
    labels = table[by].unique()
    for method, rows in table.groupby("method", sort=False):
        colour, marker = STYLES[method]
        found = rows.groupby(by, sort=False)["log_mse"].agg(["mean", "sem"])
        places = np.arange(len(labels)) + 0.03 * (list(STYLES).index(method) - 3)
        style = {"color": colour, "marker": marker, "markersize": 4, "linewidth": 1.2}
        ax.errorbar(places, found["mean"], 1.96 * found["sem"], label=method, **style)
    ax.set_xticks(range(len(labels)), [f"{label:g}" for label in labels])
    ax.set_ylabel("log test MSE")


def draw_toy(table):
    figure, (ax,) = canvas()
    bins = np.histogram_bin_edges(table["log_mse"], 60)
    for method, rows in table.groupby("method"):
        ax.hist(rows["log_mse"], bins, color=STYLES[method][0], alpha=0.75, label=method)
    ax.set(xlabel="log test MSE", ylabel="Test tasks")
    ax.legend(frameon=False)
    return figure, table.groupby("method")["log_mse"].agg(["mean", "std", "max"])


def draw_pooling(table):
    figure, (ax,) = canvas()
    colour = STYLES["pooled"][0]
    ax.plot(table["spread"], table["mean"], color=colour, label="pooled: mean")
    band = {"color": colour, "alpha": 0.2, "linewidth": 0, "label": "pooled: 5% to 95%"}
    ax.fill_between(table["spread"], table["low"], table["high"], **band)
    ax.axhline(1, color=STYLES["true causes"][0], label="true causes")
    ax.set(xlabel="Variance of the effect's coefficient between tasks", ylabel="Expected test MSE")
    ax.legend(frameon=False)
    return figure, table.set_index("spread")[::4]


def draw_generalisation(table):
    figure, axes = canvas(3, 4.2)
    for ax, (panel, rows) in zip(axes, table.groupby("panel", sort=False), strict=True):
        draw_means(ax, rows, "environments")
        ax.set(title=panel, xlabel="Training environments")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    return figure, table.pivot_table("log_mse", ["panel", "environments"], "method", sort=False)


def draw_level(table):
    figure, (ax,) = canvas(width=6.5)
    draw_means(ax, table, "level")
    ax.set_xlabel("Level of the test")
    ax.legend(frameon=False)
    return figure, table.pivot_table("log_mse", "method", "level")


def draw_selection(table):
    figure, axes = canvas(4, 3, sharey=True)
    shares = 100 * table.groupby("shifted").mean()
    for ax, (shifted, row) in zip(axes, shares.iterrows(), strict=True):
        colours = [STYLES["true causes"][0]] * 6
        colours[3 : 3 + shifted] = [STYLES["pooled"][0]] * shifted
        ax.bar(row.index, row, color=colours)
        ax.set(title=f"Shifted effects (red): {shifted}", ylim=(0, 100))
        ax.tick_params("x", rotation=60)
    axes[0].set_ylabel("Selected, % of repetitions")
    return figure, shares


FIGURES = {
    "3.2": (experiments.toy, draw_toy),
    "3.4": (experiments.against_pooling, draw_pooling),
    "3.5": (experiments.generalisation, draw_generalisation),
    "3.6": (experiments.acceptance_level, draw_level),
    "3.7": (experiments.informativeness, draw_selection),
}


def figures(folder: Path, repeats: int = 100):
    """Write each figure to FOLDER as PNG, with its results as CSV, and print a summary."""
    folder.mkdir(parents=True, exist_ok=True)
    for number, (experiment, draw) in FIGURES.items():
        table = pd.DataFrame(experiment(repeats))
        table.to_csv(folder / f"figure-{number}.csv", index=False)
        figure, summary = draw(table)
        figure.savefig(folder / f"figure-{number}.png", dpi=130)
        print(f"Figure {number}\n{summary.round(2).to_string()}\n", flush=True)
