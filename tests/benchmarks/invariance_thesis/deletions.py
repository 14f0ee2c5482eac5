"""The gene-deletion protocol on a simulated panel, the Sachs data or the Kemmeren data."""

from pathlib import Path

import numpy as np
import pandas as pd

from bayes_transfer.invariance import classical
from bayes_transfer.invariance.classical.genes import KnockoutPanel
from tests.benchmarks.invariance_thesis.figures import canvas

METHODS = ["invariant", "pooled", "mean", "DICA", "oracle"]
# PI3K was not measured, so its rows only ever train. The other two conditions are the wild type.
REAGENTS = {
    "aktinhib": "akt",
    "g0076": "pkc",
    "psitect": "pip2",
    "u0126": "mek",
    "ly": "pi3k",
    "pma": "pkc",
    "b2camp": "pka",
}
PARENTS = {
    "erk": {"mek", "pka"},
    "akt": {"erk", "pip3", "pka"},
    "mek": {"raf", "pka", "pkc"},
    "raf": {"pka", "pkc"},
    "p38": {"pka", "pkc"},
    "jnk": {"pka", "pkc"},
    "pka": {"pkc"},
    "pkc": {"plc", "pip2"},
    "pip2": {"plc", "pip3"},
    "plc": {"pip3"},
}


def ancestors(protein):
    parents = PARENTS.get(protein, set())
    return parents.union(*map(ancestors, parents))


def read_sachs(path):
    """Log fluorescence, with each reagent's target in the place of a deleted gene."""
    table = pd.read_csv(path)
    deleted = table.pop("condition").str.removeprefix("cd3cd28+").map(REAGENTS)
    return KnockoutPanel(np.log(table), deleted, {name: ancestors(name) for name in table})


def draw(groups):
    """The thesis's Figure 3.9."""
    figure, axes = canvas(3, 4.2)
    for ax, (name, rows) in zip(axes[:2], groups.items(), strict=True):
        ax.boxplot(rows[METHODS].to_numpy(), tick_labels=METHODS, showfliers=False)
        ax.set(title=f"{len(rows)} {name} problems", ylabel="Squared error")
    factors = np.geomspace(1, 100, 40)
    for worse, better in (("pooled", "invariant"), ("invariant", "pooled")):
        counts = [(rows[worse] > factor * rows[better]).sum() for factor in factors]
        axes[2].semilogx(factors, counts, label=f"{worse} is worse")
    axes[2].set(xlabel="By more than this factor", ylabel="Non-causal problems")
    axes[2].legend(frameon=False)
    return figure


def deletions(
    folder: Path,
    sachs: Path | None = None,
    kemmeren: Path | None = None,
    stressed: float = 0.0,
    least_correlation: float = 0.7,
):
    """Run the protocol on a simulated panel, or on the file that an option names."""
    if sachs:
        name, panel = "sachs", read_sachs(sachs)
    elif kemmeren:
        name, panel = "kemmeren", classical.read_kemmeren(kemmeren)
    else:
        name = f"simulated-{stressed:g}"
        panel = classical.simulate_knockouts(stressed=stressed, random_state=1)
    folder.mkdir(parents=True, exist_ok=True)
    table = classical.evaluate_deletions(
        panel.expression,
        panel.deleted,
        causes=panel.causes,
        others={"DICA": classical.DICARegressor(n_landmarks=100, random_state=0)},
        random_state=0,
        progressbar=bool(kemmeren),
    )
    table.to_csv(folder / f"deletions-{name}.csv", index=False)
    groups = {
        "causal": table[table["causal"]],
        "non-causal": table[~table["causal"] & (table["correlation"].abs() >= least_correlation)],
    }
    draw(groups).savefig(folder / f"deletions-{name}.png", dpi=130)
    for kind, rows in groups.items():
        print(
            f"{len(rows)} {kind} problems; deleted gene kept in {rows['kept'].mean():.0%}", end=""
        )
        print(f", some set accepted in {rows['accepted'].mean():.0%}")
        print(rows[METHODS].agg(["mean", "median"]).round(2).to_string())
