"""The classifier's default model written plainly, with every weight sampled."""

import pymc as pm


def plain_rows(clf, X):
    """The rows as the weights see them, and their scores."""
    inputs = clf._state.inputs
    return inputs.discriminant.centre(inputs.embedding(X)), inputs(X)["scores"]


def plain_model(clf):
    """The model that ``clf`` stands for, over all classes x features weights."""
    task, (rows, _) = clf._state.arrays.task, plain_rows(clf, clf._state.arrays.features)
    with pm.Model() as model:
        standard = pm.Normal("standard", shape=(len(clf.classes_) - 1, rows.shape[1]))
        logits = rows @ (task.loadings @ standard).T + task.rows["offsets"]
        logits += task.temperature.variable("temperature") * task.rows["scores"]
        pm.Categorical("label", logit_p=logits, observed=task.rows["labels"])
    return model


def plain_logits(clf, idata, X):
    """(chain, draw, sample, class) from draws of `plain_model`."""
    (rows, scores), posterior = plain_rows(clf, X), idata["posterior"]
    noise = (posterior["standard"].to_numpy() @ rows.T).mT @ clf._state.arrays.task.loadings.T
    return noise + posterior["temperature"].to_numpy()[..., None, None] * scores


def fast_logits(clf, X, unseen=True):
    """The same from all of the classifier's own draws; without ``unseen``, of the sampled part."""
    data, posterior = clf.model_data(X), clf._state.idata["posterior"]
    noise = data["design"] @ posterior["deviation"].to_numpy()
    noise += unseen * data["unseen_design"] @ posterior["unseen"].to_numpy()
    centre = posterior["temperature"].to_numpy()[..., None, None] * data["scores"]
    return centre + noise @ clf._state.arrays.task.loadings.T
