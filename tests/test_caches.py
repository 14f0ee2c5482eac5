"""The caches on disk: shared by processes, whole after a kill, and harmless when damaged."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from sklearn.base import clone

import bayes_transfer as bt
from bayes_transfer.backbones.cache import FeatureCache, Identity, content_key, recall, remember
from bayes_transfer.backbones.networks import ImageBackbone
from bayes_transfer.inference.compiling import compiled
from tests.estimators import cases
from tests.samples import image_folder, picture, tiny_network

PROGRAM = """
import json, sys, warnings
warnings.simplefilter("error", UserWarning)
import bayes_transfer as bt
clf = bt.FewShotClassifier("resnet18", inference="laplace", random_state=0).fit(sys.argv[1])
heavy = sorted({"torch", "pymc", "pytensor", "matplotlib"} & set(sys.modules))
print(json.dumps([heavy, clf.predict_proba(sys.argv[1]).tolist()]))
"""


def test_processes_share_a_cache_and_outlive_damage_to_it(tmp_path, resnet18):
    photos, cache = image_folder(tmp_path / "photos"), tmp_path / "cache"

    def run(processes):
        options = {"env": {**os.environ, "BAYES_TRANSFER_CACHE": str(cache)}, "text": True}
        command = [sys.executable, "-c", PROGRAM, photos]
        started = [subprocess.Popen(command, stdout=subprocess.PIPE, **options) for _ in processes]
        outputs = [process.communicate()[0] for process in started]
        assert not any(process.returncode for process in started)
        return [json.loads(output) for output in outputs]

    (_, expected), (_, other) = run("ab")
    np.testing.assert_allclose(other, expected, atol=1e-5)
    [(heavy, warm)] = run("a")
    assert heavy == []
    np.testing.assert_allclose(warm, expected, atol=1e-5)

    damaged = [*(cache / "compiled").iterdir()]
    assert len(damaged) > 3
    for path in damaged:
        path.write_bytes(path.read_bytes()[:40])
    [(heavy, healed)] = run("a")
    assert "pymc" in heavy and healed == warm
    assert all(path.stat().st_size > 40 for path in damaged if path.exists())


def test_a_model_whose_programs_are_partly_on_disk(empty_cache):
    """As after a kill, or a fit by another method. The model is then translated within a trace."""
    case = cases()["fewshot.FewShotClassifier"]

    def answer():
        compiled._RECENT.clear()
        fit = clone(case.estimator).set_params(inference="laplace").fit(**case.data())
        return case.answer(fit, case.data())

    expected = answer()
    programs = [p for p in (empty_cache / "compiled").iterdir() if b'"start"' not in p.read_bytes()]
    assert 1 < len(programs) < len([*(empty_cache / "compiled").iterdir()])
    for path in programs:
        path.unlink()
    np.testing.assert_allclose(answer(), expected)


def test_interrupted_extraction_keeps_what_it_finished(empty_cache, monkeypatch):
    images, network, embed = [picture(i) for i in range(6)], tiny_network(), ImageBackbone.embed
    expected, seen = bt.extract_features(images, network, cache=False), []

    def counting(self, batch, device, half):
        seen.append(len(batch))
        if seen.count(2) == 2 and interrupt:
            raise KeyboardInterrupt
        return embed(self, batch, device, half)

    monkeypatch.setattr(ImageBackbone, "embed", counting)
    interrupt = True
    with pytest.raises(KeyboardInterrupt):
        bt.extract_features(images, network, batch_size=2)
    interrupt, seen = False, []
    np.testing.assert_allclose(bt.extract_features(images, network, batch_size=2), expected, 1e-4)
    assert seen.count(2) == 2


def test_features_of_weights_that_have_changed_are_not_mixed_in(empty_cache, resnet18):
    images = [picture(0), picture(1)]
    stale = Identity("resnet18", "0" * 64, np.zeros(512), "cpu", "float32")
    remember("resnet18", False, None, stale)
    FeatureCache("0" * 64 + " whole").put({content_key(images[0]): np.zeros(512)})
    np.testing.assert_allclose(
        *(bt.extract_features(images, "resnet18", cache=flag) for flag in (True, False)), atol=1e-5
    )
    assert recall("resnet18", False, None).fingerprint == resnet18.fingerprint
