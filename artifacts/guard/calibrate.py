"""A sigma, or a temperature, fitted to a model's errors on rows that it was not trained on."""

from statistics import NormalDist

import numpy as np

from interlock.artifacts.guard.familiar import standardiser
from interlock.artifacts.guard.graph import FEATURE_REACH, LEAST_PROBABILITY, OWN_SIGMA
from interlock.artifacts.guard.spec import MAX_LOG_SIGMA, Affine, Sigma, rounded
from interlock.controller.prediction import Prediction
from interlock.controller.signature import Floats

HIDDEN = 64
FOLDS, STRETCHES = 5, 25
PENALTIES = (1e9, 1.0, 0.1, 0.01, 0.001)  # per row. The first leaves a constant
WORTHWHILE = 0.005  # nats a row, for each step to a more flexible sigma
ROUNDS = 15
CAUTION = 0.05  # aims a 90% interval at 91.5%, since covering too little is the worse mistake
SHORTFALL = 0.05  # the most that a level may be missed by: half of the standard band, and the rest is for chance
MAX_DIRECT = 256  # past this many columns, only the hidden units are fitted
LEVELS = np.array([0.5, 0.68, 0.8, 0.9, 0.95])


def fit_sigma(x: Floats, value: Floats, own: Floats | None, y: Floats) -> Sigma:
    """Ridge regression of log sigma under Laplace errors, which a few outliers do not sway.

    Rows are in their table's order, and folds are stretches of them, so that neighbours do not vouch for each other.
    Each output's overall size is then set so that its out-of-fold intervals cover as they should.
    """
    known = np.column_stack([x, value]).astype(np.float64)
    mean, scale = standardiser(known)
    z = np.clip((known - mean) * scale, -FEATURE_REACH, FEATURE_REACH)
    random = np.random.default_rng(0)
    # Half of the units look at one column each, and the rest at all of them.
    mix = random.normal(0, z.shape[1] ** -0.5, (z.shape[1], HIDDEN))
    mix[:, ::2] = 2 * (np.arange(z.shape[1])[::-1, None] == np.arange(HIDDEN // 2) % z.shape[1])
    hidden = Affine.of(mix, random.normal(0, 1.5, HIDDEN))
    skipped = z.shape[1] if z.shape[1] > MAX_DIRECT else 0
    features = np.column_stack([z[:, skipped:], np.tanh(z @ mix + hidden.bias)])
    centre = features.mean(axis=0)
    design = np.column_stack([features - centre, np.ones(len(z))])

    errors = np.abs(y.astype(np.float64) - value)
    errors = np.maximum(errors, 1e-3 * errors.mean(axis=0) + 1e-20)
    bases = [np.ones_like(errors), *([] if own is None else [np.clip(own.astype(np.float64), *OWN_SIGMA)])]
    trials = [_cross_validated(design, errors / base) for base in bases]
    losses = [(loss + np.log(base).mean(axis=0)).sum() for (loss, _, _), base in zip(trials, bases, strict=True)]
    choice = int(np.argmin(losses))
    _, head, unseen = trials[choice]
    size = np.log([_covering_factor(column) for column in (errors / bases[choice] / np.exp(unseen)).T])
    fitted = design @ head + size
    low, high = np.clip(np.quantile(fitted, [0.002, 0.998], axis=0), -MAX_LOG_SIGMA, MAX_LOG_SIGMA)
    return Sigma(
        mean=rounded(mean),
        scale=rounded(scale),
        hidden=hidden,
        head=Affine.of(np.pad(head[:-1], ((skipped, 0), (0, 0))), head[-1] + size - centre @ head[:-1]),
        low=rounded(low),
        high=rounded(high),
        own=bool(choice),
    )


def _cross_validated(design: Floats, errors: Floats) -> tuple[Floats, Floats, Floats]:
    """Per output, under its best penalty: the loss, the weights, and each row's log scale from the other folds."""
    fold = np.arange(len(design)) * STRETCHES // len(design) % FOLDS
    best = np.full(errors.shape[1], np.inf)
    head, unseen = np.zeros((design.shape[1], errors.shape[1])), np.zeros_like(errors)
    for penalty in PENALTIES:
        scales = np.empty_like(errors)
        for held in (fold == each for each in range(FOLDS)):
            scales[held] = design[held] @ _fit_scale(design[~held], errors[~held], penalty)
        scales = np.clip(scales, -MAX_LOG_SIGMA, MAX_LOG_SIGMA)
        loss = (scales + errors * np.exp(-scales)).mean(axis=0)
        if (better := loss < best - WORTHWHILE).any():
            best[better], unseen[:, better] = loss[better], scales[:, better]
            head[:, better] = _fit_scale(design, errors[:, better], penalty)
    return best, head, unseen


def _fit_scale(design: Floats, errors: Floats, penalty: float) -> Floats:
    """Fisher scoring. The information does not depend on the weights, so one inverse serves every round."""
    ridge = np.append(np.full(design.shape[1] - 1, penalty), 0)[:, None]
    inverse = np.linalg.inv(design.T @ design / len(design) + np.diagflat(ridge))
    weights = np.zeros((design.shape[1], errors.shape[1]))
    weights[-1] = np.log(errors.mean(axis=0))
    for _ in range(ROUNDS):
        excess = np.exp(np.minimum(np.log(errors) - design @ weights, 3)) - 1
        weights += 0.7 * inverse @ (design.T @ excess / len(design) - ridge * weights)
    return weights


def _covering_factor(ratios: Floats) -> float:
    """The sigma for these absolute errors whose central intervals come closest to covering what they claim."""
    widths = np.array([NormalDist().inv_cdf(0.5 + level / 2) for level in LEVELS])
    exact = np.quantile(ratios, LEVELS) / widths
    factors = np.geomspace(exact.min(), 1.2 * exact.max(), 128)
    misses = np.searchsorted(np.sort(ratios), factors[:, None] * widths) / len(ratios) - LEVELS
    # In one row's standard deviations, so that a miss in the tail counts for more than one in the centre.
    worst = np.abs(misses / np.sqrt(LEVELS * (1 - LEVELS)) - CAUTION).max(axis=1)
    # Bounded errors have no tail, so the closest fit would leave their centre short.
    return float(factors[np.where(misses.min(axis=1) >= -SHORTFALL, worst, np.inf).argmin()])


def fit_temperature(prediction: Prediction, labels: Floats) -> float:
    """The one that makes the labels likeliest."""
    tensors = prediction.tensors
    scores = tensors["logits"] if "logits" in tensors else np.log(tensors["probabilities"].clip(LEAST_PROBABILITY, 1))
    scores = scores.astype(np.float64) - scores.max(axis=1, keepdims=True)
    truth = np.take_along_axis(scores, labels.astype(np.int64), axis=1).mean()
    # The loss is convex in the inverse temperature, so its slope is bisected.
    low, high = np.log(1e-3), np.log(1e3)
    for _ in range(30):
        weights = np.exp(scores * np.exp(middle := (low + high) / 2))
        too_sure = ((weights * scores).sum(axis=1) / weights.sum(axis=1)).mean() > truth
        low, high = (low, middle) if too_sure else (middle, high)
    return float(f"{np.exp(-low):.5g}")
