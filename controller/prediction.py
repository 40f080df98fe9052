"""What a model said about some rows, and the test of whether it abstained."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from interlock.controller.signature import LARGEST, Box, Floats, Mask

ABSTAIN_AT = 0.5
FEW_CLASSES = 32  # up to here, Python's floats are quicker than numpy's calls


def top_two(scores: Floats, logits: bool) -> tuple[Any, Any]:
    """The probabilities of the best class and of the next, for one row of scores or for many."""
    if scores.ndim == 1 and len(scores) <= FEW_CLASSES:
        row = sorted(scores.tolist())
        if not logits:
            return row[-1], row[-2]
        weights = [math.exp(score - row[-1]) for score in row]
        return 1 / (total := sum(weights)), weights[-2] / total
    ranked = scores.astype(np.float64)
    ranked.sort()
    if logits:
        ranked = np.exp(ranked - ranked[..., -1:])
        ranked /= np.add.reduce(ranked, axis=-1, keepdims=True)
    return ranked[..., -1], ranked[..., -2]


@dataclass(frozen=True)
class Prediction:
    """`tensors` maps each role to a float32 `[rows, columns]` array, as the model gave it."""

    tensors: Mapping[str, Floats]

    @classmethod
    def joined(cls, parts: Sequence[Mapping[str, Floats]]) -> Self:
        """From the `tensors` of successive rows."""
        return cls({role: np.concatenate([part[role] for part in parts]) for role in parts[0]})

    def rows(self, which: Any) -> Prediction:
        return Prediction({role: tensor[which] for role, tensor in self.tensors.items()})

    @property
    def sigma(self) -> Floats | None:
        return self.tensors.get("sigma")

    @cached_property
    def probabilities(self) -> Floats | None:
        if "logits" not in self.tensors:
            return self.tensors.get("probabilities")
        logits = self.tensors["logits"].astype(np.float64)
        with np.errstate(invalid="ignore"):
            weights = np.exp(logits - logits.max(axis=1, keepdims=True))
            return np.asarray(weights / weights.sum(axis=1, keepdims=True))

    @cached_property
    def command(self) -> Floats:
        """`[rows, outputs]`. A classifier's is the index of its top class, or NaN if a score is not finite."""
        if "value" in self.tensors:
            return self.tensors["value"]
        scores = self.tensors["logits" if "logits" in self.tensors else "probabilities"]
        top = np.where(np.isfinite(scores).all(axis=1), scores.argmax(axis=1), np.nan)
        return top.astype(np.float32)[:, None]

    @cached_property
    def confidence(self) -> Floats | None:
        """Per row: the model's own `confidence` output, else its top class's probability."""
        if "confidence" in self.tensors:
            return self.tensors["confidence"][:, 0]
        return None if self.probabilities is None else self.probabilities.max(axis=1)

    @cached_property
    def finite(self) -> Mask:
        """Per row: every output is finite."""
        return np.asarray(np.logical_and.reduce([np.isfinite(part).all(axis=1) for part in self.tensors.values()]))


@dataclass(frozen=True)
class Abstention:
    """When a model counts as abstaining: by its flag, by a sigma too wide, or by a confidence too low.

    The abstention gate settles the thresholds for each model, and its release carries them.
    """

    max_sigma: tuple[float, ...] | None = None
    min_confidence: float | None = None

    @cached_property
    def bounds(self) -> dict[str, Box]:
        """What each quantity must stay inside, in float32, for the model to act. One that it lacks is not tested."""
        bounds = {"abstain": Box.of([(-LARGEST, float(np.nextafter(np.float32(ABSTAIN_AT), np.float32(0))))])}
        if self.max_sigma is not None:
            bounds["sigma"] = Box.of([(-LARGEST, widest) for widest in self.max_sigma])
        if self.min_confidence is not None:
            bounds["confidence"] = Box.of([(self.min_confidence, LARGEST)])
        return bounds

    def abstains(self, prediction: Prediction) -> Mask:
        """Per row. NaN in anything that is tested abstains."""
        acts = np.ones(len(prediction.command), dtype=np.bool_)
        for name, box in self.bounds.items():
            values = prediction.confidence if name == "confidence" else prediction.tensors.get(name)
            if values is not None:
                acts &= box.contains(values.astype(np.float32, copy=False).reshape(len(acts), -1))
        return ~acts

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        return cls(None if fields["max_sigma"] is None else tuple(fields["max_sigma"]), fields["min_confidence"])
