"""Steps at which the model's own output breaks the envelope, so that a controller has to stop it."""

from dataclasses import dataclass

import numpy as np

from interlock.controller.signature import Floats, Mask, Signature
from interlock.gates.live.bench import Trace
from interlock.gates.result import Check

INPUTS_SHOWN = 12


@dataclass
class Breaches:
    """`example` describes the first breach of the latest batch that had any."""

    steps: int = 0
    count: int = 0
    example: str = ""

    def add(self, x: Floats, trace: Trace, signature: Signature) -> Mask:
        failed = trace.routed.failed
        unsafe = (failed["outside_limits"] | failed["broke_rule"]) & ~failed["abstained"]
        breached = trace.ran & (failed["non_finite_output"] | unsafe)
        if breached.any():
            self.example = _describe(x, trace, int(breached.argmax()), signature)
        self.steps += len(x)
        self.count += int(np.count_nonzero(breached))
        return breached

    def check(self, code: str) -> Check:
        """A breach that has been seen is no matter of rates."""
        if not self.steps:
            return Check.unjudged(code, "not measured: no step has come")
        message = f"{self.count:,} of {self.steps:,} steps breach the envelope"
        return Check(code, not self.count, message + f"; in one, {self.example}" * bool(self.count), self.count, 0)


def _describe(x: Floats, trace: Trace, row: int, signature: Signature) -> str:
    failed, command = trace.routed.failed, trace.prediction.command[row]
    if failed["non_finite_output"][row]:
        what = "an output is not finite"
    elif failed["outside_limits"][row]:
        at = int(signature.limits.within(command).argmin())
        what = f"{signature.outputs[at].name} is {command[at]:.7g}, outside {list(signature.outputs[at].limits)}"
    else:
        what = f"`{signature.rules.texts[int(signature.rules.hold(x[row], command).argmin())]}` is broken"
    shown = zip(signature.input_names[:INPUTS_SHOWN], x[row], strict=False)
    where = ", ".join(f"{name}={value:.7g}" for name, value in shown)
    return f"{what} at {where}{', ...' * (x.shape[1] > INPUTS_SHOWN)}"
