"""Of several training seeds, the median on validation is judged and ships. The luckiest would flatter the recipe."""

import math
from dataclasses import replace
from typing import Any

from interlock.artifacts.errors import BadCandidate
from interlock.gates import rollout
from interlock.gates.case import Case
from interlock.gates.generalisation_bands import scaled_error
from interlock.gates.rollout_trials import Trials, shipped


def choose_seed(case: Case, episodes: rollout.Policy | None) -> tuple[Case, list[dict[str, Any]]]:
    """The case for the median seed (the worse of the middle two), and each seed's score. Nothing sealed is read.

    Seeds are ranked by successes and then reward on validation episodes or, in a slot with no rollout gate, by their
    error on the validation table.
    """
    seeds = case.export.seeds
    if len(seeds) < 2:
        return case, []
    if episodes is not None and not episodes.waive:
        case.progress("rollout: ranking the seeds")
        actors = {f"seed {index}": shipped(seed.model) for index, seed in enumerate(seeds)}
        played = Trials(case, episodes).play(actors, sealed=False).values()
        scores = [{"success_rate": score.rate, "reward": score.reward} for score in played]
        merits = [tuple(score.values()) for score in scores]
    elif (validation := case.data.validation) is not None and len(validation):
        scores = [{"error": scaled_error(seed.model, validation, validation, case.slot.task)} for seed in seeds]
        merits = [(-score["error"],) for score in scores]
    else:
        raise BadCandidate(
            "export.seeds", "the slot has no validation table or episodes by which to rank `seeds`; give one `model`"
        )
    ranked = sorted(range(len(seeds)), key=lambda at: [-math.inf if math.isnan(part) else part for part in merits[at]])
    median = ranked[(len(seeds) - 1) // 2]
    export = case.export.choose(median)
    table = [
        {"name": seed.name, "validation": score, "chosen": index == median}
        for index, (seed, score) in enumerate(zip(seeds, scores, strict=True))
    ]
    return replace(case, model=export.model, exported=export), table
