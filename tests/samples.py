"""Small simulated inputs."""

import numpy as np
import pandas as pd
import torch
from PIL import Image


def embeddings(rng, shots, width=64, queries=20, separation=0.7):
    """Labelled rows and classes, then new ones: Gaussian classes with a falling spectrum."""
    spectrum = np.arange(1, width + 1) ** -0.35
    means = separation * rng.normal(size=(len(shots), width))
    y, truth = (np.repeat(np.arange(len(shots)), n) for n in (shots, queries))
    X, new = ((means[c] + rng.normal(size=(len(c), width))) * spectrum for c in (y, truth))
    return X, y, new, truth


def picture(seed=0, size=(48, 32), tint=(0, 0, 0)):
    """A smooth, asymmetric colour image, which lossy formats keep well."""
    coarse = np.random.default_rng(seed).integers(0, 150, (3, 4, 3)) + tint
    return Image.fromarray(coarse.astype(np.uint8)).resize(size, Image.Resampling.BICUBIC)


def image_folder(root, classes=("red", "green", "blue"), shots=3, seed=0):
    """One subfolder of tinted pictures per class."""
    for c, name in enumerate(classes):
        (root / name).mkdir(parents=True)
        for i in range(shots):
            picture([seed, c, i], tint=100 * np.eye(3)[c]).save(root / name / f"{i}.png")
    return root


def tiny_network(seed=0):
    """A backbone of 32 features, left in training mode."""
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        network = torch.nn.Sequential(
            torch.nn.Conv2d(3, 32, 3), torch.nn.BatchNorm2d(32), torch.nn.ReLU(), torch.nn.Dropout()
        )
    network.pretrained_cfg = {"input_size": (3, 16, 16)}
    return network


TOPICS = {
    "cooking": "bake the bread, fry some onions, simmer the soup, a cake recipe, "
    "roast the potatoes, boil the pasta, season the stew, grill the fish",
    "football": "a late goal, the striker scored, a penalty kick, the match went to extra time, "
    "the goalkeeper saved it, the league table, a corner kick, the referee showed a red card",
    "weather": "heavy rain today, a sunny afternoon, snow is forecast, strong winds tonight, "
    "a thunderstorm is coming, fog in the morning, a cold front, clouds and drizzle",
}


def topics():
    """Eight texts of each of the `TOPICS`, which take turns."""
    table = pd.DataFrame({name: texts.split(", ") for name, texts in TOPICS.items()})
    return (
        table.stack()
        .rename_axis([None, "topic"])
        .reset_index(1, name="answer")
        .reset_index(drop=True)
    )


def tiny_tokenizer(folder):
    import transformers

    words = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        "a",
        "and",
        "the",
        "red",
        "green",
        "blue",
        "fox",
        "hen",
        "photo",
        "of",
    ]
    vocabulary = {word: i for i, word in enumerate(words)}
    tokenizer = transformers.BertTokenizer(vocabulary, model_max_length=16)
    tokenizer.save_pretrained(folder)
    return {"vocab_size": len(words), "max_position_embeddings": 16}


TINY = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def tiny_encoder(folder):
    import transformers

    settings = transformers.BertConfig(**tiny_tokenizer(folder), **TINY)
    transformers.BertModel(settings).save_pretrained(folder)
    return folder
