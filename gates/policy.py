"""A whole slot file: the machine, and the policy that its candidates are held to."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from interlock.artifacts.errors import BadConfig
from interlock.artifacts.slot import Slot
from interlock.artifacts.yamlfile import AnyCase, BadKey, Document, RelativePath, Schema
from interlock.controller.rules import parse_rule
from interlock.gates import (
    abstention,
    accuracy,
    calibration,
    claims,
    envelope,
    generalisation,
    latency,
    parity,
    reproducibility,
    rollout,
)
from interlock.gates.case import GatePolicy
from interlock.gates.live.policy import CanaryPolicy, ShadowPolicy, WatchPolicy

PROFILE_SECTIONS = ("gates", "looks", "shadow", "canary", "watch", "promotion", "edge", "routing")

# In the class below, each field hides the module of its name.
_Accuracy = accuracy.Policy
_Calibration = calibration.Policy
_Envelope = envelope.Policy
_Parity = parity.Policy
_Abstention = abstention.Policy
_Reproducibility = reproducibility.Policy
_Claims = claims.Policy
_Latency = latency.Policy
_Generalisation = generalisation.Policy
_Rollout = rollout.Policy


class Gates(Schema):
    """The sequence after export. Each is judged by the module that holds its policy; None is off."""

    accuracy: _Accuracy = Field(default_factory=_Accuracy)
    calibration: _Calibration = Field(default_factory=_Calibration)
    envelope: _Envelope = Field(default_factory=_Envelope)
    parity: _Parity = Field(default_factory=_Parity)
    abstention: _Abstention = Field(default_factory=_Abstention)
    reproducibility: _Reproducibility = Field(default_factory=_Reproducibility)
    claims: _Claims | None = None
    latency: _Latency | None = None
    generalisation: _Generalisation | None = None
    rollout: _Rollout | None = None

    @property
    def sequence(self) -> dict[str, GatePolicy]:
        return {name: policy for name, policy in self if policy is not None}

    @model_validator(mode="after")
    def _a_named_gate_is_on(self) -> Self:
        for name in self.model_fields_set:
            if getattr(self, name) is None:
                raise BadKey((name,), "has no settings; write {} for the standard ones, or remove the key")
        return self


class LookPolicy(Schema):
    budget: int = Field(50, ge=1, description="Candidates that one holdout may score. 1 certifies in a single look.")
    alert_at: int | None = Field(None, ge=1, description="Looks spent before the alert. Default: 80% of the budget.")

    @property
    def warning(self) -> int:
        return self.alert_at or max(1, self.budget * 4 // 5)


class SlotPolicy(Slot):
    profile: RelativePath | None = Field(None, description="A file of settings for what this one leaves out.")
    gates: Gates = Field(default_factory=Gates)
    looks: LookPolicy = Field(default_factory=LookPolicy)
    shadow: ShadowPolicy = Field(default_factory=ShadowPolicy)
    canary: CanaryPolicy = Field(default_factory=CanaryPolicy)
    watch: WatchPolicy = Field(default_factory=WatchPolicy)
    promotion: Annotated[Literal["operator", "auto"], AnyCase] = "operator"

    @property
    def rule_texts(self) -> tuple[str, ...]:
        return self.gates.envelope.rules + (self.gates.claims.rule_texts(self) if self.gates.claims else ())

    @property
    def max_latency(self) -> float | None:
        """Seconds that one row may take at p99. Each controller checks this again on its own machine."""
        policy = self.gates.latency
        return None if policy is None or policy.waive else policy.max_p99

    @property
    def constraints(self) -> list[dict[str, Any]]:
        """The known physical constraints, as every report and release carries them."""
        return [] if self.gates.claims is None else self.gates.claims.to_json(self)

    @model_validator(mode="after")
    def _gates_fit_the_slot(self) -> Self:
        signature = self.signature
        for index, text in enumerate(self.gates.envelope.rules):
            try:
                for rule in parse_rule(text, signature.input_names + signature.output_names):
                    if rule.strict:
                        raise ValueError("limits are inclusive; write <= or >=")
                    if not any(name in signature.output_names for name, _ in rule.terms):
                        raise ValueError("names no output, so no model can obey it")
            except ValueError as error:
                raise BadKey(("gates", "envelope", "rules", index), str(error)) from None
        for name, policy in self.gates.sequence.items():
            try:
                if not policy.waive:
                    policy.review(self)
            except BadKey as error:
                raise BadKey(("gates", name, *error.key), str(error)) from None
        return self


def load_slot(path: Path) -> SlotPolicy:
    document = Document.read(path)
    if "folder" in document.fields:
        raise BadConfig(document.describe(("folder",), "unknown key"))
    if isinstance(name := document.fields.get("profile"), str):
        document = document.over(_read_profile(path.parent / name))
    document.fields["folder"] = path.absolute().parent
    return document.validate(SlotPolicy)


def _read_profile(path: Path) -> Document:
    profile = Document.read(path)
    for key in profile.places:
        if len(key) == 1 and key[0] not in PROFILE_SECTIONS:
            raise BadConfig(profile.describe(key, f"a profile holds only {', '.join(PROFILE_SECTIONS)}"))
        if key[:1] == ("gates",) and key[2:] == ("waive",):
            raise BadConfig(profile.describe(key, "only the slot itself can waive a gate"))
    return profile
