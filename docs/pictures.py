"""Copy the manual's pictures out of the notebooks: ``python docs/pictures.py``."""

import base64
import json
from pathlib import Path

DOCS = Path(__file__).parent
# Each picture is the first one of a notebook whose cell holds the given text.
PICTURES = {
    "intervals": ("few_shot", "predict_interval("),
    "novelty": ("few_shot", "novelty_score("),
    "counts": ("few_shot", "clf.count("),
    "episodes": ("weight_priors", "plot_evaluation("),
    "weights": ("weight_priors", "plot_prior_check("),
    "shortcut": ("shortcuts", "load_digits("),
    "shortcut-removed": ("shortcuts", "predict_interval("),
    "ellipsoids": ("shortcuts", "plot_ellipsoids("),
    "inclusion": ("invariance", "plot_inclusion("),
    "coverage": ("invariance", "plot_coverage("),
    "gain": ("multitask", "plot_gain("),
    "restored": ("distortions", "plot_examples("),
    "direction": ("cause_or_effect", "engel"),
}


def stored_picture(notebook: str, text: str) -> bytes:
    path = DOCS.parent / "notebooks" / f"{notebook}.ipynb"
    for cell in json.loads(path.read_text("utf-8"))["cells"]:
        if text in "".join(cell["source"]):
            for output in cell.get("outputs", []):
                if png := output.get("data", {}).get("image/png"):
                    return base64.b64decode("".join(png))
    raise ValueError(f"No cell of {path.name} holds {text!r} and shows a picture. Edit PICTURES.")


if __name__ == "__main__":
    for name, place in PICTURES.items():
        (DOCS / "pictures" / f"{name}.png").write_bytes(stored_picture(*place))
