"""The simulated breeder under a real Controller, stepping on a thread of its own."""

import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from interlock.controller import Controller
from interlock.controller.signature import Signature
from interlock.examples.fusion.plants import Breeder, heating_schedule

PERIOD = 0.001


@dataclass
class Stretch:
    """Consecutive steps with one model loaded, or none. `missed` steps gave no command that the slot permits."""

    model: str
    first: int
    steps: int = 0
    by_model: int = 0
    missed: int = 0
    squared_error: float = 0.0

    @property
    def rmse(self) -> float:
        return float((self.squared_error / self.steps) ** 0.5)


class ControlLoop:
    def __init__(self, config: Path, signature: Signature) -> None:
        self.config, self.signature = config, signature
        self.stretches: list[Stretch] = []
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self) -> Self:
        self.controller = Controller.from_config(self.config, fallback=heating_schedule)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()
        self.controller.close()

    def has_run(self, model: str, steps: int) -> bool:
        """True once the latest `steps` steps, or more, had this model loaded."""
        return any(last.model == model and last.steps >= steps for last in self.stretches[-1:])

    def _run(self) -> None:
        plant = Breeder(np.random.default_rng(1))
        while not self._stop.wait(PERIOD):
            x = plant.sense()
            decision = self.controller.step(x)
            power = float(decision.command[0])
            needed = plant.act(power)
            self.controller.outcome(decision, needed)

            if not self.stretches or self.stretches[-1].model != decision.model:
                self.stretches.append(Stretch(decision.model, decision.step))
            stretch = self.stretches[-1]
            stretch.squared_error += (power - needed) ** 2
            stretch.by_model += decision.source == "model"
            stretch.missed += not self.signature.permits(x, decision.command)
            stretch.steps += 1
