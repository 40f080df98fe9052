"""What a judge works with and never changes: the slot, the models behind their dual gates, and the training rows."""

from dataclasses import dataclass

import numpy as np

from interlock.controller.prediction import Prediction
from interlock.controller.routing import DualGate, Routed
from interlock.controller.runner import Model
from interlock.controller.signature import Floats, Mask
from interlock.controller.traffic import Batch
from interlock.gates.live.training import Training
from interlock.gates.policy import SlotPolicy


@dataclass
class Episode:
    """What a model carries from one of a stream's steps to the next. `in_sync`: no step was missed since a start."""

    last: int = -1
    streak: int = 0
    state: Floats | None = None
    in_sync: bool = False


@dataclass(frozen=True)
class Trace:
    """What a model would have done. `in_sync` marks the steps at which its state is the one that a controller had."""

    prediction: Prediction
    routed: Routed
    in_sync: Mask

    @property
    def ran(self) -> Mask:
        """The steps at which a controller would have judged the model's output."""
        return ~self.routed.failed["outside_regime"] & ~self.routed.failed["state_out_of_bounds"]


@dataclass(frozen=True)
class Pilot:
    """A model as a controller would run it. `id` is its candidate id."""

    id: str
    model: Model
    gate: DualGate

    def signals(self, batch: Batch) -> Floats:
        """The slot's signals in its own order; NaN for one that the batch lacks."""
        names = self.gate.routing.signals
        signals = np.full((len(batch), len(names)), np.nan, dtype=np.float32)
        for column, name in enumerate(names):
            if batch.signals is not None and name in batch.signal_names:
                signals[:, column] = batch.signals[:, batch.signal_names.index(name)]
        return signals

    def run(self, batch: Batch, episode: Episode) -> Trace:
        """Takes a stream's next steps. As on a controller, only a recurrent model sees inputs outside the regime."""
        x, regime = batch.inputs, self.gate.signature.regime
        assert x is not None
        within = regime.within(x) if self.model.binding.state is None else np.isfinite(x)
        safe = x if within.all() else np.where(within, x, regime.low)
        if self.model.binding.state is None:
            prediction, states, in_sync = self.model.predict(safe), None, np.ones(len(x), dtype=np.bool_)
        else:
            prediction, states, in_sync = self._in_order(batch, safe, np.asarray(within.all(axis=1)), episode)
        routed = self.gate.route(x, prediction, self.signals(batch), episode.streak, states)
        episode.streak = routed.streak
        return Trace(prediction, routed, in_sync)

    def _in_order(self, batch: Batch, x: Floats, runs: Mask, episode: Episode) -> tuple[Prediction, Floats, Mask]:
        initial = self.model.initial_state(1)
        assert initial is not None
        steps, states, in_sync = [], [], []
        for row, step in enumerate(batch.step.tolist()):
            start = batch.start is not None and bool(batch.start[row])
            if start or episode.state is None:
                episode.state = initial
            episode.in_sync = start or (episode.in_sync and step == episode.last + 1)
            episode.last = step
            prediction, following = self.model.step(x[row : row + 1], episode.state)
            steps.append(prediction.tensors)
            states.append(episode.state)
            in_sync.append(episode.in_sync)
            if runs[row] and np.isfinite(episode.state).all():
                episode.state = following
        return Prediction.joined(steps), np.concatenate(states), np.array(in_sync)


@dataclass(frozen=True)
class Bench:
    """`since` is when the model took its seat, or was promoted."""

    slot: SlotPolicy
    pilot: Pilot
    incumbent: Pilot | None = None
    training: Training | None = None
    since: float = 0.0
