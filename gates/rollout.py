"""Can the model run the machine? It is played in closed loop on sealed episodes, beside the incumbent."""

import hashlib
import json
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from interlock.artifacts.errors import BadEnvironment
from interlock.artifacts.slot import Slot
from interlock.artifacts.yamlfile import Arguments, BadKey, Names, RelativePath, Seconds, Share
from interlock.gates.case import Case, GatePolicy
from interlock.gates.result import Findings
from interlock.gates.slot_code import SlotCode

SHORTEST_SEAL = 16


def _info(text: str) -> str:
    if not text.startswith("info.") or text == "info.":
        raise ValueError("write it as info.<key>, for a key of the environment's info")
    return text


def _success(text: str) -> str:
    if text.lower() in ("survive", "return"):
        return text.lower()
    if not text.startswith("info."):
        raise ValueError("must be survive, return or info.<key>")
    return _info(text)


def _factory(text: str) -> str:
    module, _, name = text.partition(":")
    if not all(part.isidentifier() for part in (*module.split("."), *name.split("."))) or module.endswith(".py"):
        raise ValueError("write it as module:factory, such as plant:make for plant.py beside this file")
    return text


def _environment(text: str) -> str:
    module, colon, _ = text.partition(":")
    if colon:
        _factory(f"{module}:name")
    return text


InfoKey = Annotated[str, AfterValidator(_info)]
Sigma = Annotated[float, Field(ge=0)]


class Policy(GatePolicy):
    env: Annotated[str, AfterValidator(_environment)] = Field("", description="A Gymnasium id, or module:factory.")
    options: Arguments = Field({}, description="The environment's arguments.")
    assets: Names = Field((), description="Files that the environment reads, to send to a cluster's workers.")
    episodes: int = Field(24, ge=1, le=100_000)
    horizon: int = Field(500, ge=1, le=100_000_000, description="The budget of steps in an episode.")
    repeats: int = Field(1, ge=1, le=1000, description="Runs from each start. All of them must succeed.")
    sensor_noise: Sigma | dict[str, Sigma] = Field(0.0, description="A sigma added to every input, or to named ones.")
    success: Annotated[str, AfterValidator(_success)] = Field("survive", description="survive, return or info.<key>.")
    min_return: float | None = Field(None, description="With `success: return`, the reward that a run must total.")
    failure: InfoKey | None = Field(None, description="A run fails at the first step where this is true.")
    tracking: InfoKey | None = Field(None, description="The error at each step: a number, or one per component.")
    max_tracking_error: float | None = Field(None, gt=0, description="For the upper bound of its mean.")
    min_success: float = Field(0.5, gt=0, lt=1, description="For the one-sided Wilson lower bound of success.")
    confidence: float = Field(0.95, ge=0.8, lt=1)
    baseline: RelativePath | None = Field(None, description="A model file or archive that the candidate must beat.")
    min_lift: Share = Field(0.25, description="The candidate's rate of success, less the baseline's.")
    reference: Annotated[str, AfterValidator(_factory)] | None = Field(
        None, description="module:factory for a controller that must solve every episode."
    )
    max_paired_regressions: int = Field(0, ge=0, description="Episodes that only the incumbent passes.")
    max_handover: Share = Field(0.05, description="Share of steps on which a controller would have fallen back.")
    seed: int = Field(0, ge=0, description="Another number draws fresh episodes.")
    seal: RelativePath | None = Field(None, description="A file of secret bytes, from which sealed episodes are drawn.")
    lockstep: int = Field(12, ge=1, le=1024, description="Environments open at once in a worker.")
    timeout: Seconds = Field(600, gt=0, description="The longest wait for the next group of episodes.")

    @model_validator(mode="after")
    def _settings_agree(self) -> Self:
        if not self.env and not self.waive:
            raise BadKey(("env",), "is needed: a Gymnasium id such as CartPole-v1, or module:factory")
        if (self.success == "return") != (self.min_return is not None):
            raise BadKey(("min_return",), "goes with `success: return`; give both or neither")
        if self.max_tracking_error is not None and self.tracking is None:
            raise BadKey(("max_tracking_error",), "needs `tracking: info.<key>`")
        if self.baseline is None and self.min_lift != type(self).model_fields["min_lift"].default:
            raise BadKey(("min_lift",), "needs `baseline`, the model to beat")
        for index, pattern in enumerate(self.assets):
            if not pattern or pattern.startswith("/") or ".." in pattern.split("/"):
                raise BadKey(("assets", index), "must be a path or a pattern inside the slot's folder")
        return self

    def review(self, slot: Slot) -> None:
        self.noise(slot)

    def noise(self, slot: Slot) -> tuple[float, ...]:
        """A sigma per input; empty if there is no noise."""
        names = slot.signature.input_names
        if not isinstance(self.sensor_noise, dict):
            return (self.sensor_noise,) * len(names) if self.sensor_noise else ()
        groups = {column.name: column.names for column in slot.inputs}
        sigmas = dict.fromkeys(names, 0.0)
        for key, sigma in sorted(self.sensor_noise.items(), key=lambda item: item[0] not in groups):
            if key not in groups and key not in names:
                raise BadKey(("sensor_noise", key), "is not one of the slot's inputs")
            sigmas |= dict.fromkeys(groups.get(key, [key]), sigma)
        return tuple(sigmas.values())

    def code(self, slot: Slot) -> SlotCode:
        """The slot's own code that episodes depend on."""
        modules = [target.partition(":")[0] for target in (self.env, self.reference or "") if ":" in target]
        return SlotCode.gather(slot.folder, modules, self.assets)

    def episode_seeds(self, slot: Slot, sealed: bool) -> list[int]:
        """All different. Validation seeds are even and sealed ones odd, so no episode is in both tiers."""
        key = self._key(slot, sealed)
        seeds: dict[int, None] = {}
        draw = 0
        while len(seeds) < self.episodes:
            # 31 bits, which every simulator takes.
            seeds[int.from_bytes(hashlib.sha256(key + draw.to_bytes(8)).digest()[:4]) >> 2 << 1 | sealed] = None
            draw += 1
        return list(seeds)

    def sealed(self, case: Case) -> list[str]:
        """Only fresh episodes change the digest: another count, horizon or threshold is no new holdout."""
        from interlock.gates.rollout_trials import Trials

        if case.rehearsal:
            return []
        Trials(case, self).prepare()  # so that a broken set-up costs no look
        return [hashlib.sha256(b"episodes" + self._key(case.slot, sealed=True)).hexdigest()]

    def _key(self, slot: Slot, sealed: bool) -> bytes:
        secret = b""
        if sealed and self.seal:
            try:
                secret = self.seal.read_bytes().strip()
            except OSError as error:
                raise BadEnvironment(f"gates.rollout.seal: {self.seal}: {error.strerror}") from None
            if len(secret) < SHORTEST_SEAL:
                raise BadEnvironment(f"gates.rollout.seal needs {SHORTEST_SEAL} bytes or more: openssl rand -hex 32")
        return hashlib.sha256(json.dumps([slot.name, self.seed, sealed]).encode() + secret).digest()


def judge(case: Case, policy: Policy) -> Findings:
    from interlock.gates.rollout_checks import judge_episodes

    return judge_episodes(case, policy)
