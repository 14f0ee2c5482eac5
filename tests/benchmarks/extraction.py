"""Feature extraction beside a plain timm DataLoader loop, on the flower photos."""

import os
import tempfile
import time
import zipfile
from pathlib import Path

import numpy as np
import timm
import torch
import typer
from torchvision.datasets import ImageFolder

import bayes_transfer as bt


def plain(folder, model, workers):
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    loader = torch.utils.data.DataLoader(ImageFolder(folder, transform), 32, num_workers=workers)
    with torch.inference_mode():
        return torch.cat([model(batch) for batch, _ in loader]).numpy()


def main(images: Path, backbone: str = "resnet18.a1_in1k"):
    """Loading the weights is left out on both sides; filling our cache is not."""
    model = timm.create_model(backbone, pretrained=True, num_classes=0).eval()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["BAYES_TRANSFER_CACHE"] = scratch
        with zipfile.ZipFile(images / "flowers.zip") as archive:
            archive.extractall(scratch, [n for n in archive.namelist() if n.endswith(".jpg")])
        folder = Path(scratch) / "flowers"
        bt.extract_features(np.zeros((1, 8, 8), np.uint8), backbone)
        runs = {
            "DataLoader, 0 workers": lambda: plain(folder, model, 0),
            "DataLoader, 2 workers": lambda: plain(folder, model, 2),
            "ours": lambda: bt.extract_features(folder, backbone, progressbar=False),
            "ours, cached": lambda: bt.extract_features(folder, backbone, progressbar=False),
        }
        reference = None
        for name, run in runs.items():
            start = time.perf_counter()
            features = np.asarray(run())
            rate = len(features) / (time.perf_counter() - start)
            reference = features if reference is None else reference
            print(f"{name}: {rate:.1f} images/s, off by {np.abs(features - reference).max():.1e}")


if __name__ == "__main__":
    typer.run(main)
