"""Networks that are trained for invariance, as scikit-learn estimators."""

from dataclasses import KW_ONLY, replace
from typing import Self

import numpy as np
import pandas as pd
from scipy import special
from sklearn.base import ClassifierMixin, RegressorMixin, is_classifier
from sklearn.metrics import accuracy_score

from bayes_transfer.data import validation as checks
from bayes_transfer.data.images.finding import ImageSet, find_images
from bayes_transfer.data.pairing import paired
from bayes_transfer.data.validation import read_target
from bayes_transfer.irm import base, forward
from bayes_transfer.irm.base import EnvironmentEstimator, Examples, Fitted, has_pixels
from bayes_transfer.runtime.estimators import with_constructor
from bayes_transfer.runtime.files import PathLike
from bayes_transfer.runtime.progress import progress
from bayes_transfer.runtime.types import ColumnLike, ImagesLike, Seed, TableLike


@with_constructor
class IRMEstimator(EnvironmentEstimator):
    """The base of `IRMClassifier`, which documents it, and of `IRMRegressor`."""

    method: str = "irm"
    _: KW_ONLY
    strength: float | tuple[float, ...] = (0, 1, 10, 100, 10_000)
    selection: str = "invariance"
    hidden: tuple[int, ...] = (128, 64)
    ridge: float = 0.001
    epochs: int = 100
    batch_size: int = 256
    learning_rate: float = 0.001
    held_out: float = 0.2
    image_size: int = 32
    checkpoint: PathLike | None = None
    device: str | None = None
    progressbar: bool = True
    random_state: Seed = None

    def fit(
        self,
        X: TableLike | ImagesLike,
        y: ColumnLike = None,
        environment: ColumnLike = None,
        *,
        validation: tuple[TableLike | ImagesLike, ColumnLike] | None = None,
    ) -> Self:
        """Learn from two or more environments.

        Parameters
        ----------
        X
            A table (text columns are factors, NaN is a gap), features, or images: a folder, a
            list of paths or a uint8 array.
        y, environment
            One value per sample, or the name of a column of a table. A folder laid out as
            class/environment/image needs only ``environment="subfolders"``.
        validation
            ``(X, y)`` from a further environment, on which to choose the strength instead. A score
            on that environment is then no longer a test.
        """
        from bayes_transfer.irm import training
        from bayes_transfer.runtime.tensors import choose_device
        from bayes_transfer.storage.checkpoints import Checkpoint

        strengths, device = self._check_parameters(), choose_device(self.device)
        file = Checkpoint(self.checkpoint, "IRMCheckpoint")
        drawn = checks.random_generator(self.random_state).integers(2**31).item()
        seed = file.seed(drawn, self.random_state)
        categorical = is_classifier(self)
        if has_pixels(X):
            side, shown = self.image_size, self.progressbar
            examples = base.read_images(X, y, environment, categorical, side, shown)
        else:
            examples = base.read_table(X, y, environment, categorical)
        classes = examples.classes
        units = (examples.y.mean(), examples.y.std()) if classes is None else (0.0, 1.0)
        rows = training.Rows(
            examples.X.astype("f4", copy=False),
            (examples.y - units[0]) / units[1],
            examples.environment,
            training.hold_out(examples, self.held_out, seed),
            "squared" if classes is None else "binary" if len(classes) == 2 else "multiclass",
        )
        extra = None if validation is None else self._read_validation(validation, examples, units)

        recipe = training.Recipe(
            self.hidden, self.epochs, self.batch_size, self.learning_rate, seed
        )
        layers, history = training.train_hidden_layers(rows, recipe, device, file, self.progressbar)
        rows = replace(rows, X=forward.features(layers, rows.X))
        extra = extra and (forward.features(layers, extra[0]), extra[1])
        path = training.last_layers(rows, self.method, strengths, self.ridge, device)
        heads = [*progress(path, "Penalising", "strength", self.progressbar, total=len(strengths))]

        table = pd.DataFrame([training.evaluate(head, rows, extra) for head in heads], strengths)
        rule = self.selection if validation is None else "validation"
        best = training.choose(table, rule)
        if classes is None:  # Back to the target's own units.
            table.loc[:, table.columns.str.contains("loss|instability")] *= units[1] ** 2
        arrays = {
            **{f"hidden.{name}": values for name, values in layers.items()},
            "head": heads[best] * units[1] + units[0] * np.eye(len(heads[best]))[-1, :, None],
        }
        facts = {"candidates": table.to_dict("list"), "strengths": strengths, "history": history}
        facts |= {"chosen": best, "selected_on": training.RULES[rule][1], "classes": classes}
        return self._adopt(Fitted.of(examples, arrays, **facts))

    def _adopt(self, fitted: Fitted) -> Self:
        facts = fitted.facts
        self.candidates_ = pd.DataFrame(
            facts["candidates"], pd.Index(facts["strengths"], name="strength")
        )
        self.strength_ = facts["strengths"][facts["chosen"]]
        self.selected_on_ = facts["selected_on"]
        self.history_ = list(facts["history"])
        if facts["classes"] is not None:
            self.classes_ = np.array(facts["classes"])
        return super()._adopt(fitted)

    def _overview(self) -> tuple[str, pd.DataFrame]:
        text = (
            f"Fitted to {len(self.environments_)} environments. The strength {self.strength_:g} "
            f"was selected on {self.selected_on_}."
        )
        return text, self.candidates_

    def _outputs(self, X: TableLike | ImagesLike) -> np.ndarray:
        rows, arrays = self._rows(X, self.progressbar), self._state.arrays
        layers = {
            k.removeprefix("hidden."): v.astype(float) for k, v in arrays.items() if k != "head"
        }
        return forward.apply(arrays["head"], forward.features(layers, rows))

    def _read_validation(
        self, validation: object, examples: Examples, units: tuple[float, float]
    ) -> tuple[np.ndarray, np.ndarray]:
        if not isinstance(validation, tuple | list) or len(validation) != 2:
            raise TypeError("validation must be a pair (X, y) from a further environment.")
        X, y = validation
        X = find_images(X) if has_pixels(X) else X
        y = paired(y, X, "y")
        rows = examples.layout.rows(X, examples.schema, type(self).__name__, self.progressbar)
        rows = rows.astype("f4")
        if not len(rows):
            raise ValueError("validation has no samples. Pass some, or leave it out.")
        if examples.classes is None:
            return rows, (read_target(y, len(rows)) - units[0]) / units[1]
        labels = checks.labels_of(X if y is None else rows, y)
        positions = checks.class_positions(labels, examples.classes)
        if (positions < 0).any():
            raise ValueError(
                f"validation has the labels {np.unique(labels[positions < 0])[:10].tolist()}, "
                f"which are not among the classes {examples.classes[:30].tolist()}. Remove those."
            )
        return rows, positions

    def _check_parameters(self) -> list[float]:
        """The strengths to try, in rising order."""
        from bayes_transfer.irm.objectives import METHODS

        checks.one_of("method", self.method, METHODS)
        checks.one_of("selection", self.selection, ("invariance", "loss"))
        checks.probability("held_out", self.held_out)
        for name in ("epochs", "batch_size", "image_size"):
            checks.positive_integer(name, getattr(self, name))
        if not isinstance(self.hidden, tuple | list):
            raise TypeError(
                "hidden must list the layers' widths, such as (128, 64), or be () for a linear "
                f"model; got {self.hidden!r}."
            )
        for width in self.hidden:
            checks.positive_integer("Each width in hidden", width)
        checks.within("ridge", self.ridge, 0)
        checks.within("learning_rate", self.learning_rate, 0)
        given = np.ravel(np.array(self.strength, dtype=object)).tolist() or [self.strength]
        strengths = sorted({checks.within("strength", value, 0) for value in given})
        return [0.0] if self.method == "erm" else strengths


class IRMClassifier(ClassifierMixin, IRMEstimator):
    """A network that gives up what predicts the class in some environments better than in others.

    Its hidden layers are trained on the environments' mean risk, until the loss on held-out rows
    stops falling. The last layer is then fitted under the penalty at each strength, and one is
    chosen, by default from the training environments alone.

    Parameters
    ----------
    method
        ``"irm"``, ``"vrex"``, ``"group_dro"``, or ``"erm"`` for no penalty; see `objective`.
    strength
        One, or several to choose from.
    selection
        ``"invariance"`` takes the least ``extrapolated_loss``. ``"loss"`` takes the least held-out
        loss, which favours whatever shortcut works in the training environments.
    hidden
        The widths of the rectified layers; ``()`` gives a linear model.
    ridge
        The weight of the last layer's squared norm beside the risk.
    epochs, batch_size, learning_rate
        Of the hidden layers' training by AdamW. The first two are upper limits.
    held_out
        The share of each environment that is not trained on.
    image_size
        Images are cropped to a square and resized to this side. For photos, pass features from
        `bayes_transfer.extract_features` instead.
    checkpoint
        A file that is written after every epoch. The same call resumes from it.
    device
        A Torch device; by default CUDA, else MPS, else the CPU.
    progressbar
        Show progress on steps that take more than a moment.
    random_state
        An int makes the fit repeatable on a CPU.

    Attributes
    ----------
    candidates_ : pandas.DataFrame
        By strength: ``loss`` and ``accuracy`` on held-out rows; ``instability``, by how much the
        environments disagree on the outputs' scale; ``extrapolated_loss``, which adds ten times
        that; whether it ``collapsed`` to no better than a constant; and with ``validation``, the
        ``validation_loss`` and ``validation_accuracy``.
    strength_ : float
        The one that was chosen.
    selected_on_ : str
        What it was chosen on, in words. Report this beside any score.
    history_ : list of float
        The held-out loss after each epoch of the hidden layers, for a standardised target.
    classes_ : ndarray
    environments_ : list of str
    """

    def predict_proba(self, X: TableLike | ImagesLike) -> np.ndarray:
        """Probabilities (sample x class); columns follow ``classes_``."""
        return special.softmax(forward.logits(self._outputs(X)), axis=1)

    def predict(self, X: TableLike | ImagesLike) -> np.ndarray:
        """The most probable class of each sample."""
        best = forward.logits(self._outputs(X)).argmax(axis=1)
        return self.classes_[best]

    def score(
        self, X: TableLike | ImagesLike, y: ColumnLike = None, sample_weight: ColumnLike = None
    ) -> float:
        """Accuracy. Labels are matched by name, and may come from the subfolders of ``X``."""
        X = find_images(X) if has_pixels(X) else X
        guesses = forward.logits(self._outputs(X)).argmax(axis=1)
        labelled = X if y is None and isinstance(X, ImageSet) else guesses
        labels = checks.labels_of(labelled, paired(y, X, "y"))
        truth = checks.class_positions(labels, self.classes_)
        return float(accuracy_score(truth, guesses, sample_weight=sample_weight))


class IRMRegressor(RegressorMixin, IRMEstimator):
    """`IRMClassifier` for a numeric target, under the squared error. It has the same arguments.

    The target is standardised in training, so ``strength`` does not depend on its units.
    ``candidates_`` is in the target's own squared units, and has no accuracies.
    """

    def predict(self, X: TableLike | ImagesLike) -> np.ndarray:
        """The predicted target of each sample."""
        return self._outputs(X)[:, 0]

    def score(
        self, X: TableLike | ImagesLike, y: ColumnLike, sample_weight: ColumnLike = None
    ) -> float:
        """The coefficient of determination. ``y`` is paired with ``X`` by name where it can be."""
        X = find_images(X) if has_pixels(X) else X
        return super().score(X, paired(y, X, "y"), sample_weight)
