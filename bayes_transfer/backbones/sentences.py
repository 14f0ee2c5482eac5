"""Networks that read texts: sentence-transformers models, and the half of SigLIP that does."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file

from bayes_transfer.backbones.base import Backbone, rounding
from bayes_transfer.backbones.hub import Files

# The tokens of one forward pass. A CPU is quickest while their activations fit in its cache.
_TOKENS = {"cpu": 1024, "cuda": 32768, "mps": 8192}
# The ways to pool, under the names of older files' flags, in the order in which they are joined.
_FLAGS = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}


@dataclass(frozen=True)
class TextBackbone(Backbone):
    """``preprocessing`` has the ``window`` in tokens, the ``prompt`` and whether to ``lower``."""

    tokenizer: Any

    def prepare(self, source: str, framing: str = "whole") -> list[np.ndarray]:
        """A text's tokens, in equal pieces that fit the window. Each begins and ends as it does."""
        text = self.preprocessing["prompt"] + source
        tokens = self.tokenizer(
            text.lower() if self.preprocessing["lower"] else text, verbose=False
        )
        ids, window = np.array(tokens["input_ids"]), self.preprocessing["window"]
        if len(ids) <= window:
            return [ids]
        opening, closing = self.preprocessing["frame"]
        head, body, tail = np.split(ids, [opening, len(ids) - closing])
        pieces = -(-len(body) // (window - opening - closing))
        return [np.r_[head, piece, tail] for piece in np.array_split(body, pieces)]

    def embed(self, batch: list, device: torch.device, precision: str) -> np.ndarray:
        """A text's pieces are averaged. Those of about one length share a forward pass."""
        pieces = [piece for text in batch for piece in text]
        lengths = np.array([len(piece) for piece in pieces])
        order, found = np.argsort(-lengths, kind="stable"), []
        self.network.to(device)
        rest = order
        while len(rest):
            part, rest = np.split(
                rest, [max(_TOKENS.get(device.type, 1024) // lengths[rest[0]], 1)]
            )
            mask = np.arange(lengths[part[0]]) < lengths[part, None]
            ids = np.full(mask.shape, self.tokenizer.pad_token_id or 0)
            ids[mask] = np.concatenate([pieces[i] for i in part])
            inputs = (torch.from_numpy(x).to(device) for x in (ids, mask))
            with torch.inference_mode(), rounding(device, precision):
                found.append(self.network(*inputs).float().cpu().numpy())
        counts = np.array([len(text) for text in batch])
        sums = np.add.reduceat(np.concatenate(found)[order.argsort()], counts.cumsum() - counts)
        return sums / counts[:, None].astype("f4")

    def _test_sample(self) -> list[np.ndarray]:
        return self.prepare("Thomas Bayes's essay was read to the Royal Society in 1763.")


class Pooled(torch.nn.Module):
    """A transformer whose tokens are pooled, past the first ``skipped``, and then transformed."""

    def __init__(
        self, encoder: torch.nn.Module, modes: list[str], skipped: int, after: list[torch.nn.Module]
    ) -> None:
        super().__init__()
        self.encoder, self.after = encoder, torch.nn.Sequential(*after)
        self.modes, self.skipped = modes, skipped

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        tokens = self.encoder(input_ids=ids, attention_mask=mask.long())[0].float()
        place = torch.arange(1, ids.shape[1] + 1, device=ids.device)
        weight = (mask & (place > self.skipped))[..., None].float()
        ramp = weight * place[:, None]
        pooled = {
            "cls": lambda: tokens[:, self.skipped],
            "max": lambda: tokens.masked_fill(weight == 0, -torch.inf).amax(1),
            "mean": lambda: (tokens * weight).sum(1) / weight.sum(1),
            "mean_sqrt_len_tokens": lambda: (tokens * weight).sum(1) / weight.sum(1).sqrt(),
            "weightedmean": lambda: (tokens * ramp).sum(1) / ramp.sum(1),
            "lasttoken": lambda: tokens[range(len(ids)), mask.sum(1) - 1],
        }
        return self.after(torch.cat([pooled[mode]() for mode in self.modes], dim=1))


class Normalize(torch.nn.Module):
    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.normalize(rows)


class Captions(torch.nn.Module):
    """SigLIP's text encoder, which was trained on texts that are padded to its whole window."""

    def __init__(self, encoder: torch.nn.Module, padding: int) -> None:
        super().__init__()
        self.encoder, self.padding = encoder, padding

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        missing = self.encoder.config.max_position_embeddings - ids.shape[1]
        padded = torch.nn.functional.pad(ids, (0, missing), value=self.padding)
        return self.encoder(input_ids=padded).pooler_output


def load_captions(name: str, files: Files) -> TextBackbone:
    encoder, tokenizer = files.network().text_model, files.tokenizer()
    settings = _preprocessing(tokenizer, encoder.config.max_position_embeddings, "", True)
    return TextBackbone(name, Captions(encoder, tokenizer.pad_token_id).eval(), settings, tokenizer)


def load_sentences(name: str, files: Files) -> TextBackbone:
    """Follow the model's ``modules.json``, as the sentence-transformers library does."""

    def settings(folder: str, file: str = "config.json") -> Any:
        path = files.find([Path(folder, file).as_posix()])
        return json.loads(path.read_bytes()) if path else {}

    modules = [(x["type"].rpartition(".")[2], x["path"]) for x in settings("", "modules.json")]
    kinds = [kind for kind, _ in modules]
    if kinds[:2] != ["Transformer", "Pooling"] or {*kinds[2:]} - {"Dense", "Normalize", "Dropout"}:
        raise ValueError(
            f"It is no sentence-transformers model that pools a transformer's tokens: its "
            f"modules.json lists {kinds}. Compute its embeddings yourself, and pass those with "
            "backbone=None."
        )
    (_, first), (_, second) = modules[:2]
    encoder, tokenizer = files.network(first), files.tokenizer(first)
    own, pooling = settings(first, "sentence_bert_config.json"), settings(second)
    model = settings("", "config_sentence_transformers.json")
    prompt = model.get("prompts", {}).get(model.get("default_prompt_name")) or ""
    positions = getattr(encoder.config, "max_position_embeddings", 512)
    window = own.get("max_seq_length") or min(tokenizer.model_max_length, positions)
    preprocessing = _preprocessing(tokenizer, window, prompt, own.get("do_lower_case", False))

    flagged = [mode for flag, mode in _FLAGS.items() if pooling.get(f"pooling_mode_{flag}")]
    modes = np.atleast_1d(pooling.get("pooling_mode") or flagged or "mean").tolist()
    skipped = preprocessing["frame"][0] * bool(prompt and not pooling.get("include_prompt", True))
    after: list[torch.nn.Module] = []
    for kind, folder in modules[2:]:
        if kind == "Dense":
            after += _dense(settings(folder), files.weights(folder))
        after += [Normalize()] * (kind == "Normalize")
    network = Pooled(encoder, modes, skipped, after).eval()
    return TextBackbone(name, network, preprocessing | {"pooling": (modes, skipped)}, tokenizer)


def _preprocessing(tokenizer: Any, window: int, prompt: str, lower: bool) -> dict[str, Any]:
    """``frame`` counts the special and the prompt's tokens before a text, and those after it."""
    special = tokenizer("a", return_special_tokens_mask=True)["special_tokens_mask"]
    opening = special.index(0) + len(tokenizer.tokenize(prompt))
    frame = opening, special[::-1].index(0)
    return {"window": window, "prompt": prompt, "lower": lower, "frame": frame}


def _dense(settings: dict[str, Any], weights: Path) -> list[torch.nn.Module]:
    if settings.get("use_residual"):
        raise ValueError("Its dense layer has a residual connection, which is not supported.")
    state = load_file(weights) if weights.suffix != ".bin" else torch.load(weights, "cpu")
    layer = torch.nn.Linear(settings["in_features"], settings["out_features"], settings["bias"])
    layer.load_state_dict({name.removeprefix("linear."): value for name, value in state.items()})
    return [layer, getattr(torch.nn, settings["activation_function"].rpartition(".")[2])()]
