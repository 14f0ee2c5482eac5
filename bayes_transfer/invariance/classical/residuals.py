"""Per-environment summaries of the residuals of many linear fits at once."""

from __future__ import annotations

from functools import cached_property

import numpy as np

# A block of residuals, sets by rows in float32, stays in the processor's cache.
_BLOCK_ROWS = 512
_BLOCK_VALUES = 2**16


class Residuals:
    """The residuals ``columns @ w`` for each row ``w`` of a ``weights`` matrix (set, column).

    Every summary is (set, environment). Means and squares come from each environment's QR factor
    and cost nothing per row; absolute values need a pass over the rows.
    """

    def __init__(self, columns: np.ndarray, codes: np.ndarray) -> None:
        self.columns, self.codes, self.counts = columns, codes, np.bincount(codes)
        parts = np.split(columns[np.argsort(codes, kind="stable")], self.counts.cumsum()[:-1])
        self.centres = np.array([part.mean(axis=0) for part in parts])
        self._factors = [np.linalg.qr(part - part.mean(axis=0)) for part in parts]

    def means(self, weights: np.ndarray) -> np.ndarray:
        return weights @ self.centres.T

    def squares(self, weights: np.ndarray) -> np.ndarray:
        """Sums of squares about each environment's own mean."""
        rotated = (weights @ root.T for _, root in self._factors)
        return np.column_stack([np.einsum("ij,ij->i", part, part) for part in rotated])

    def distances(self, weights: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """Means of ``abs(residual - its environment's mean + offset)``.

        In an orthonormal basis nothing large cancels, so float32 keeps about six digits however
        well the fit explains the target.
        """
        totals = np.zeros(offsets.shape)
        for k, (_, root) in enumerate(self._factors):
            rotated = np.column_stack([weights @ root.T, offsets[:, k]]).astype(np.float32)
            for block in self._blocks[k]:
                ones, step = np.ones(block.shape[1], np.float32), _BLOCK_VALUES // block.shape[1]
                for start in range(0, len(rotated), step):
                    values = rotated[start : start + step] @ block
                    totals[start : start + step, k] += np.abs(values, out=values) @ ones
        return totals / self.counts

    @cached_property
    def _blocks(self) -> list[list[np.ndarray]]:
        return [
            [
                np.ascontiguousarray(np.c_[rows, np.ones(len(rows))].T, np.float32)
                for rows in np.array_split(basis, -(-len(basis) // _BLOCK_ROWS))
            ]
            for basis, _ in self._factors
        ]
