"""The sums behind the calibration gate, over the holdout rows on which the model would act."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from interlock.artifacts import probes
from interlock.artifacts.errors import BadCandidate
from interlock.controller.prediction import Abstention, Prediction
from interlock.controller.signature import Floats, Mask
from interlock.gates.case import Case
from interlock.gates.holdout import GUARD, Scored, holdout_of, scored, scored_sample
from interlock.gates.statistics.blocks import CELLS, Blocks, Doubles, count_by_cell, sum_by_cell
from interlock.gates.statistics.scores import Reliability, brier, confidence_bins, covered, crps, half_widths, rank

SUM_TOLERANCE = 0.02  # leaves room for probabilities in fp16 or int8
TAIL_SIGMAS = (5.0, 10.0, 20.0)
REGIME_PROBES = 2048


class Acting:
    """A model that abstains on most rows is the abstention gate's to refuse, and is scored here on all of them."""

    def __init__(self, case: Case, abstention: Abstention) -> None:
        self.case, self.grouped = case, holdout_of(case).grouped
        sample = scored_sample(case)
        self.abstention = abstention if abstention.abstains(sample.predictions[0]).mean() < 0.5 else None
        self.sample = self._kept(sample)
        # A holdout leaves parts of the regime empty, and a linear head may give a negative sigma there.
        said = case.model.predict(probes.uniform(case.signature.regime, REGIME_PROBES))
        _refuse_nonsense(said.rows(said.finite & ~abstention.abstains(said)))

    def __iter__(self) -> Iterator[Scored]:
        return map(self._kept, scored(self.case))

    def _kept(self, chunk: Scored) -> Scored:
        _refuse_nonsense(chunk.predictions[0])
        if self.abstention is None:
            return chunk
        abstains = self.abstention.abstains(chunk.predictions[0])
        return chunk[~abstains] if abstains.any() else chunk


def _refuse_nonsense(prediction: Prediction) -> None:
    given, confidence = prediction.tensors.get("probabilities"), prediction.confidence
    if not all(np.isfinite(part).all() for role, part in prediction.tensors.items() if role != "abstain"):
        raise BadCandidate("calibration.not_finite", "an output is NaN or infinite on rows inside the regime")
    if prediction.sigma is not None and (lowest := prediction.sigma.min(initial=1)) <= 0:
        raise BadCandidate(
            "calibration.sigma",
            f"sigma is {'zero' if lowest == 0 else 'negative'} on rows inside the regime; it must be a standard "
            f"deviation, not its logarithm or a bare linear output; {GUARD} a calibrated one",
        )
    if given is not None and ((given < -SUM_TOLERANCE).any() or (np.abs(given.sum(axis=1) - 1) > SUM_TOLERANCE).any()):
        raise BadCandidate(
            "calibration.probabilities",
            "the probabilities are negative or do not sum to 1; if they are logits, say so under `outputs`",
        )
    if confidence is not None and ((confidence < -SUM_TOLERANCE) | (confidence > 1 + SUM_TOLERANCE)).any():
        raise BadCandidate("calibration.probabilities", "the confidence must lie between 0 and 1")


@dataclass(frozen=True)
class Intervals:
    """One output's. `inside` is `[cells, sigma bins, levels]` and `counts` is `[cells, sigma bins]`.

    `beyond` is `[cells, TAIL_SIGMAS]`. `crps` is the model's; `constant_crps` is what its errors would score with their
    RMS as a constant sigma.
    """

    inside: Doubles
    counts: Doubles
    beyond: Doubles
    crps: Doubles
    constant_crps: Doubles
    z_rms: float


def measure_intervals(acting: Acting, levels: Sequence[float], bins: int) -> list[Intervals]:
    """`levels` rise. Sigma bins hold equal shares of the rows, and rows of equal sigma share a bin."""
    errors, sigmas = _errors(acting.sample)
    edges = np.quantile(sigmas, np.arange(1, bins) / bins, axis=1).T
    constants = np.maximum(np.sqrt(np.mean(errors**2, axis=1)), 1e-30)
    z_rms = np.sqrt(np.mean((errors / sigmas) ** 2, axis=1))
    widths, shape = half_widths(levels), (CELLS, bins, len(levels) + 1)
    histograms, scores = np.zeros((len(errors), *shape)), np.zeros((len(errors), 2, CELLS))
    beyond = np.zeros((len(errors), len(TAIL_SIGMAS), CELLS))
    for chunk in acting:
        for output, (error, sigma) in enumerate(zip(*_errors(chunk), strict=True)):
            z = np.abs(error / sigma)
            place = (chunk.cells * bins + rank(sigma, edges[output])) * shape[2] + rank(z, widths)
            far = np.flatnonzero(z > TAIL_SIGMAS[0])
            beyond[output] += [count_by_cell(chunk.cells[far[z[far] > sigmas]]) for sigmas in TAIL_SIGMAS]
            histograms[output] += np.bincount(place, minlength=histograms[output].size).reshape(shape)
            scores[output] += [sum_by_cell(chunk.cells, crps(error, each)) for each in (sigma, constants[output])]
    totals = histograms.cumsum(axis=-1)
    return [
        Intervals(total[..., :-1], total[..., -1], tail.T, score[0], score[1], float(z))
        for total, tail, score, z in zip(totals, beyond, scores, z_rms, strict=True)
    ]


Region = tuple[str, Blocks]


def extreme_regions(acting: Acting, wide: float, narrow: float) -> list[tuple[list[Region], list[Region]]]:
    """Per output: the third and the end tenth of an input where `wide` covers least, and where `narrow` covers most."""
    sample = acting.sample
    inside = np.moveaxis(covered(*_errors(sample), [wide, narrow]), -1, 0).astype(np.float32, order="C")
    thirds, ends = _regions(acting.case.signature.input_names, sample.columns)

    def region(where: str, members: Mask, hits: np.ndarray) -> Region:
        sums, counts = (sum_by_cell(sample.cells, each) for each in (hits * members, members))
        return where, Blocks.of(sums, counts, acting.grouped)

    found: list[tuple[list[Region], list[Region]]] = [([], []) for _ in inside[0]]
    for kind in (thirds, ends):
        shares = np.array([inside @ members.astype(np.float32) / np.count_nonzero(members) for _, members in kind])
        for output, (least, most) in enumerate(found):
            least.append(region(*kind[shares[:, 0, output].argmin()], inside[0, output]))
            most.append(region(*kind[shares[:, 1, output].argmax()], inside[1, output]))
    return found


def _regions(names: Sequence[str], columns: Floats) -> tuple[list[tuple[str, Mask]], list[tuple[str, Mask]]]:
    """Each input's thirds, and the tenths at its ends. Equal values stay together, so some have too few rows."""
    thirds, ends, last = [], [], columns.shape[1] - 1
    for name, x in zip(names, columns, strict=True):
        lowest, low, high, highest = np.sort(x)[[last // 10, last // 3, 2 * last // 3, last - last // 10]]
        ranks = rank(x, np.array([low, high]))
        thirds += [(f"{name} is {word}", ranks == at) for at, word in enumerate(("low", "middling", "high"))]
        ends += [(f"{name} is lowest", x <= lowest), (f"{name} is highest", x >= highest)]
    return [each for each in thirds if np.count_nonzero(each[1]) > last / 10], ends


def _errors(chunk: Scored) -> tuple[Doubles, Doubles]:
    """Errors and sigmas, each `[outputs, rows]`."""
    prediction = chunk.predictions[0]
    assert prediction.sigma is not None
    errors = np.subtract(prediction.command.T, chunk.rows.y.T, dtype=np.float64, order="C")
    return errors, prediction.sigma.T.astype(np.float64, order="C")


@dataclass(frozen=True)
class Confidences:
    """`rows`, `confidence` and `right` are `[cells, bins]`. `trivial_brier` is that of the classes' frequencies.

    `class_rows` and `class_misses` (right less confidence) are `[cells, predicted classes]`.
    """

    rows: Doubles
    confidence: Doubles
    right: Doubles
    brier: Doubles
    trivial_brier: Doubles
    class_rows: Doubles
    class_misses: Doubles

    @property
    def reliability(self) -> Reliability:
        return Reliability(self.rows.sum(axis=0), self.confidence.sum(axis=0), self.right.sum(axis=0))


def measure_confidences(acting: Acting, bins: int) -> Confidences:
    classes = len(acting.case.signature.outputs[0].classes)
    frequencies = np.bincount(acting.sample.rows.y[:, 0].astype(np.intp), minlength=classes) / len(acting.sample.rows)
    trivial = frequencies @ frequencies - 2 * frequencies + 1
    binned, scores = np.zeros((3, CELLS * bins)), np.zeros((2, CELLS))
    by_class = np.zeros((2, CELLS * classes))
    for chunk in acting:
        prediction, labels = chunk.predictions[0], chunk.rows.y[:, 0].astype(np.intp)
        assert prediction.confidence is not None and prediction.probabilities is not None
        place = chunk.cells * bins + confidence_bins(prediction.confidence, bins)
        weights = None, prediction.confidence, prediction.command[:, 0] == labels
        binned += [np.bincount(place, each, CELLS * bins) for each in weights]
        place = chunk.cells * classes + prediction.command[:, 0].astype(np.intp)
        by_class += [np.bincount(place, each, CELLS * classes) for each in (None, weights[2] - weights[1])]
        scores += [
            sum_by_cell(chunk.cells, each) for each in (brier(prediction.probabilities, labels), trivial[labels])
        ]
    rows, confidence, right = binned.reshape(3, CELLS, bins)
    return Confidences(rows, confidence, right, scores[0], scores[1], *by_class.reshape(2, CELLS, classes))
