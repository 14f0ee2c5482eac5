"""Texts to features, against the sentence-transformers library."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from sentence_transformers import SentenceTransformer

import bayes_transfer as bt
from bayes_transfer.backbones import zoo
from bayes_transfer.backbones.networks import BackboneUnavailableError
from bayes_transfer.backbones.sentences import TextBackbone
from tests.samples import tiny_encoder

TEXTS = ["red", "The FOX and a red hen", "hen, hen and hen!", "a fox and a hen and a red fox", "."]


def saved(folder, pooling="mean", after=(), **settings):
    from sentence_transformers.sentence_transformer import modules

    encoder = modules.Transformer(str(tiny_encoder(folder / "encoder")))
    parts = [encoder, modules.Pooling(32, pooling, settings.pop("include_prompt", True))]
    parts += [getattr(modules, kind)(*arguments) for kind, *arguments in after]
    SentenceTransformer(modules=parts, **settings).save(str(folder), create_model_card=False)
    return folder


@pytest.mark.parametrize(
    "settings",
    [
        {"pooling": "cls", "after": [("Dense", 32, 40), ("Normalize",)]},
        {"pooling": ("max", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")},
        {"prompts": {"topic": "a hen "}, "default_prompt_name": "topic"},
        {"prompts": {"topic": "a hen "}, "default_prompt_name": "topic", "include_prompt": False},
    ],
)
def test_a_folder_is_pooled_as_its_files_prescribe(settings, tmp_path):
    expected = SentenceTransformer(str(saved(tmp_path, **settings))).encode(TEXTS)
    np.testing.assert_allclose(bt.extract_features(TEXTS, tmp_path), expected, atol=1e-5)


def test_a_published_model_gives_the_features_of_the_library(minilm):
    expected = SentenceTransformer(zoo.source_of("minilm")).encode(TEXTS)
    for name, texts in {"minilm": np.array(TEXTS), "all-MiniLM-L6-v2": iter(TEXTS)}.items():
        np.testing.assert_allclose(bt.extract_features(texts, name), expected, atol=1e-5)


def test_a_long_text_is_the_mean_of_its_pieces(tmp_path):
    """The window of 16 tokens holds 14 words."""
    pieces = ["red fox " * 6, "a hen " * 6, "the and " * 6]
    expected = SentenceTransformer(str(saved(tmp_path))).encode(pieces).mean(axis=0)
    found = bt.extract_features(["".join(pieces), "fox"], str(tmp_path))
    np.testing.assert_allclose(found[0], expected, atol=1e-5)


def test_empty_texts_are_named_and_get_no_features(minilm):
    texts = pd.Series(["fox", None, " \u200b\n", 7.0, np.nan, "7"], list("abcdef"), object)
    with pytest.warns(bt.SuspectDataWarning, match="3 of the 6 texts .* rows b, c, e"):
        found = bt.extract_features(texts, "minilm")
    assert found.isnull().all("feature").to_series().tolist() == [0, 1, 1, 0, 1, 0]
    np.testing.assert_array_equal(found.sel(sample="d"), found.sel(sample="f"))


def test_the_cache_spares_the_network_and_holds_no_text(minilm, empty_cache, monkeypatch):
    first = bt.extract_features(["a secret answer"], "minilm")
    monkeypatch.delattr(TextBackbone, "embed")
    np.testing.assert_array_equal(bt.extract_features("a secret answer", "minilm"), first)
    assert not any(b"secret" in x.read_bytes() for x in empty_cache.rglob("*") if x.is_file())


def test_workers_give_the_same_features(tmp_path):
    from distributed import Client

    expected = bt.extract_features(TEXTS, saved(tmp_path))
    with Client(processes=False, n_workers=1, dashboard_address=None) as client:
        found = bt.extract_features(TEXTS, tmp_path, client=client, batch_size=2, device="cpu")
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("samples", "backbone", "remedy"),
    [
        (TEXTS, "resnet18", "minilm"),
        (pd.Series([None, *TEXTS]), "siglip", "minilm"),
        (TEXTS, torch.nn.Identity(), "minilm"),
        (["a/fox.jpg", "a/hen.PNG"], "minilm", "dinov2-small"),
        (np.zeros((2, 8, 8), np.uint8), "mpnet", "dinov2-small"),
        (".", "minilm", "dinov2-small"),
    ],
)
def test_the_wrong_kind_of_backbone_names_the_right_one(samples, backbone, remedy):
    with pytest.raises(ValueError, match=f"backbone='{remedy}'"):
        bt.extract_features(samples, backbone)


def test_a_text_may_resemble_a_path(minilm):
    for text in (".", "I cannot open my photo.jpg"):
        assert bt.extract_features([text], "minilm").shape == (1, 384)


def test_a_module_that_we_lack_is_named(tmp_path):
    (tmp_path / "modules.json").write_text(json.dumps([{"type": "x.BoW", "path": ""}]))
    with pytest.raises(BackboneUnavailableError, match=r"BoW.*backbone=None"):
        bt.extract_features(TEXTS, tmp_path)
