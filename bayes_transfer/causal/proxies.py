"""Proxy variables, which turn two single objects into a scatter plot (thesis, 5.1 and 5.2)."""

from abc import ABC, abstractmethod
from pathlib import PurePath
from typing import cast

import numpy as np
import pandas as pd

from bayes_transfer.data import validation
from bayes_transfer.runtime.types import Seed


class Proxy[Entity, Draws](ABC):
    """A random variable, and a projection of its draws on a thing. Subclass it for your own.

    `direction` draws once, and judges the scatter plot of the two things' projections.
    """

    def read(self, entity: object) -> Entity:
        """The thing in the form that `draw` and `project` take; by default as it is."""
        return cast("Entity", entity)

    @abstractmethod
    def draw(self, entities: list[Entity], rng: np.random.Generator) -> Draws:
        """Draws of the proxy variable. They must not depend on the order of ``entities``."""

    @abstractmethod
    def project(self, draws: Draws, entity: Entity) -> np.ndarray:
        """One number for each draw."""

    def scatter(self, x: object, y: object, random_state: Seed = None) -> pd.DataFrame:
        """The projections on ``x`` and on ``y``, in two columns."""
        entities = [self.read(x), self.read(y)]
        draws = self.draw(entities, validation.random_generator(random_state))
        names = [PurePath(e).name if isinstance(e, str | PurePath) else "" for e in (x, y)]
        columns = names if all(names) and names[0] != names[1] else ["x", "y"]
        projections = [self.project(draws, entity) for entity in entities]
        return pd.DataFrame(np.column_stack(projections), columns=columns)


class Patches(Proxy[np.ndarray, np.ndarray]):
    """``count`` random squares of ``side`` pixels, projected on an image as their mean brightness.

    The images are paths, Pillow images or arrays, of one size. An array of floats is taken as it
    is, so a filter's negative values are kept.
    """

    def __init__(self, count: int = 1024, side: int = 10) -> None:
        self.count = validation.positive_integer("count", count)
        self.side = validation.positive_integer("side", side)

    def __repr__(self) -> str:
        return f"Patches(count={self.count}, side={self.side})"

    def read(self, entity: object) -> np.ndarray:
        from bayes_transfer.data.images.decoding import UnreadableImageError, decode
        from bayes_transfer.data.images.finding import find_images

        if isinstance(entity, np.ndarray) and entity.dtype.kind in "fi":
            if entity.ndim < 2 or entity.shape[2:] not in ((), (1,), (3,)):
                raise ValueError(f"An image must be H x W or H x W x 3; got shape {entity.shape}.")
            if not np.isfinite(entity).all():
                raise ValueError("An image holds NaN or infinite values. Fill them in.")
            return np.atleast_3d(entity).mean(axis=2)
        found = find_images([entity])
        try:
            return np.asarray(decode(found.sources[0])).mean(axis=2, dtype="f4")
        except UnreadableImageError as error:
            raise found.unreadable({0: str(error)}) from error

    def draw(self, entities: list[np.ndarray], rng: np.random.Generator) -> np.ndarray:
        """The patches' top left corners, as (2, patch). No corner is drawn twice."""
        height, width = check_sizes(entities)
        if min(height, width) < 2 * self.side:
            raise ValueError(
                f"The images are {width} x {height} pixels, too small for patches of side "
                f"{self.side}. Use larger images or a smaller side."
            )
        room = np.subtract((height, width), self.side - 1)
        corners = rng.choice(room.prod(), min(self.count, room.prod()), replace=False)
        return np.array(np.unravel_index(corners, room))

    def project(self, draws: np.ndarray, entity: np.ndarray) -> np.ndarray:
        windows = np.lib.stride_tricks.sliding_window_view(entity, (self.side, self.side))
        return windows[tuple(draws)].mean(axis=(1, 2), dtype=float)


def check_sizes(images: list[np.ndarray]) -> tuple[int, int]:
    """The height and width that all of ``images`` must have."""
    shapes = list(dict.fromkeys(image.shape for image in images))
    if len(shapes) > 1:
        sizes = " and ".join(f"{width} x {height}" for height, width in shapes[:5])
        raise ValueError(
            f"The images are {sizes} pixels, and patches are compared place by place. Resize or "
            "crop them so that they show the same scene at the same size."
        )
    return shapes[0]
