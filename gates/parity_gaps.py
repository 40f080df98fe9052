"""How far apart two models' outputs are, as a share of each output's magnitude."""

from dataclasses import dataclass
from decimal import ROUND_CEILING, Context

import numpy as np

from interlock.artifacts.export.wiring import Array, Tensors
from interlock.controller.prediction import ABSTAIN_AT
from interlock.controller.signature import Signature


@dataclass(frozen=True)
class Gap:
    """The worst cell among `of` rows, of which `rows` are past the tolerance."""

    share: float
    rows: int
    of: int
    subject: str
    got: float
    wanted: float
    where: str

    @property
    def enough(self) -> float:
        """`share`, rounded up to two figures."""
        return float(Context(2, ROUND_CEILING).create_decimal(repr(self.share)))

    def describe(self, against: str) -> str:
        return f"{self.subject} is {self.got:.7g} where {against} gives {self.wanted:.7g}{self.where}"


def lost(got: Array, wanted: Array) -> Array:
    """The cells in which one side is not finite, and the other is not the same."""
    both_finite = np.isfinite(got) & np.isfinite(wanted)
    return np.asarray(~both_finite & (got != wanted) & ~(np.isnan(got) & np.isnan(wanted)))


class Scale:
    """The magnitude that each cell's difference is a share of.

    On typical rows it is the column's largest value there, so that a value near zero is not held to a relative
    tolerance and a huge one at a corner cannot hide a small drift. Elsewhere it grows with the values found there.
    """

    def __init__(
        self, signature: Signature, roles: Tensors, wanted: Array, kinds: Array, x: Array, limit: float
    ) -> None:
        self.signature, self.x, self.kinds, self.limit = signature, x, kinds, limit
        role_of = np.array([role for role, table in roles.items() for _ in table.T])
        self.flags = role_of == "abstain"
        self.subjects = [
            subject_of(signature, role, at) for role, table in roles.items() for at in range(table.shape[1])
        ]
        size = np.where(np.isfinite(wanted), np.abs(wanted), 0)
        if (logits := role_of == "logits").any():
            size[:, logits] = size[:, logits].max(axis=1, keepdims=True)
        usual = size[kinds == 0].max(axis=0)
        usual = np.where(usual > 0, usual, size.max(axis=0))
        usual[np.isin(role_of, ("abstain", "probabilities", "confidence")) | (usual == 0)] = 1
        floors = np.stack([np.maximum(usual, np.quantile(size[kinds == at], 0.9, axis=0)) for at in range(3)])
        self.magnitude = np.maximum(size, floors[kinds])

    def shares(self, got: Array, wanted: Array, rows: Array | slice) -> Array:
        """Per cell. A flag that falls on the other side of its threshold is as wrong as can be."""
        with np.errstate(invalid="ignore"):
            shares = np.abs(got - wanted[rows]) / self.magnitude[rows]
        flipped = self.flags & ((got < ABSTAIN_AT) != (wanted[rows] < ABSTAIN_AT))
        return np.where(np.isfinite(shares), np.where(flipped & (shares > 1e-6), np.maximum(shares, 1), shares), 0)

    def gap(self, got: Array, wanted: Array, whose: str = "", only: Array | None = None) -> Gap:
        shares = self.shares(got, wanted, slice(len(got)))
        if only is None:  # between batch sizes
            return self.worst(np.maximum(shares, lost(got, wanted[: len(got)])), got, wanted, whose)
        shares *= only[:, None]
        flipped = self.flags & (shares >= 1) & ((got < ABSTAIN_AT) != (wanted < ABSTAIN_AT))
        shares[flipped] = flipped.sum() / only.sum()  # a flag has no near miss, so its measure is the share of rows
        return self.worst(shares, got, wanted, whose, int(only.sum()))

    def worst(self, shares: Array, got: Array, wanted: Array, whose: str = "", of: int = 0) -> Gap:
        row, column = np.unravel_index(shares.argmax(), shares.shape)
        cells = [f"{name}={value:.6g}" for name, value in zip(self.signature.input_names, self.x[row], strict=True)]
        # A training row is not quoted: it could also be in the holdout.
        where = f" at {', '.join(cells[:12])}{', ...' if cells[12:] else ''}" if self.kinds[row] else ""
        past = int((shares > self.limit).any(axis=1).sum())
        subject = whose + self.subjects[column]
        return Gap(
            float(shares[row, column]), past, of or len(got), subject, got[row, column], wanted[row, column], where
        )


def subject_of(signature: Signature, role: str, column: int) -> str:
    if role in ("logits", "probabilities"):
        return f"the score of {signature.outputs[0].classes[column]}"
    if role in ("value", "sigma"):
        return ("sigma of " if role == "sigma" else "") + signature.output_names[column]
    return role
