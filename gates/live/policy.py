"""The `shadow`, `canary` and `watch` sections of a slot."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from interlock.artifacts.routing_policy import Texts
from interlock.artifacts.yamlfile import BadKey, Schema, Seconds, Share

WEEK = 7 * 86400.0


def _outcomes(value: Any) -> Any:
    text = str(value).lower()
    return {"true": "required", "yes": "required", "false": "none", "no": "none"}.get(text, text)


class LivePolicy(Schema):
    confidence: float = Field(0.975, ge=0.8, le=0.999, description="Of each bound, over all looks at it together.")


class TrialPolicy(LivePolicy):
    min_samples: int = Field(1000, ge=1, description="Steps with distinct, finite inputs that are not training rows.")
    min_duration: Seconds = Field(3600.0, description="Time that the traffic must cover.")
    max_gap: Seconds = Field(300.0, gt=0, description="Of a silence between batches, at most this much counts as time.")
    min_outcomes: int | None = Field(
        None, ge=1, description="Measured outcomes of the model's steps. Default: a tenth of min_samples, at least 30."
    )

    @property
    def outcomes_needed(self) -> int:
        return self.min_outcomes or max(30, self.min_samples // 10)


class ShadowPolicy(TrialPolicy):
    seat_time: Seconds = Field(WEEK, gt=0, description="After this, an undecided model gives way to one that waits.")
    supersede: bool = Field(False, description="A newer candidate that passes its gates retires those that wait.")
    min_eligible: Share = Field(0.2, lt=1, description="Share of steps on which the dual gate would let the model act.")
    max_latency: Seconds = Field(0.05, gt=0, description="The p95 of one step's processor time on the daemon's host.")
    outcomes: Annotated[Literal["required", "none"], BeforeValidator(_outcomes)] = Field(
        "required", description="`none` says that the true value is never measured; max_difference then decides."
    )
    max_difference: float = Field(
        0.1, ge=0, description="The p95 of the difference from what acted, as a share of the span of the limits."
    )

    @model_validator(mode="after")
    def _the_seat_lasts_long_enough(self) -> Self:
        if self.min_duration > self.seat_time:
            raise BadKey(("min_duration",), f"is longer than seat_time ({self.seat_time:g} s); raise that too")
        return self


class CanaryPolicy(TrialPolicy):
    controllers: Texts = Field((), description="They get a model first. With none, there is no canary stage.")
    min_share: Share = Field(0.2, lt=1, description="Share of their steps that the model must take.")
    max_added_latency: Seconds = Field(0.005, description="By how much the model's p95 may exceed the fallback's.")
    hazard_steps: int = Field(10, ge=0, description="A hazard this many steps after a model step, or fewer, fails.")


class WatchPolicy(LivePolicy):
    window: int = Field(10_000, ge=100, description="The latest steps and outcomes that the incumbent is judged on.")
    min_outcomes: int = Field(100, ge=1, description="Measured outcomes before error and coverage are judged.")
    max_breaches: int = Field(10, ge=0, description="Steps in the window whose command a controller must stop.")
    max_drift: float = Field(2.0, gt=0, description="Of any input from the training table, in standard deviations.")
    max_age: Seconds | None = Field(None, gt=0, description="Time since promotion after which the watch alerts.")
    rollback: bool = Field(False, description="Roll back one step when error or coverage is shown to be off limits.")
