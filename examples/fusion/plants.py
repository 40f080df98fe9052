"""The simulated machines. Their laws are made up, and describe no real device."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from interlock.controller.signature import Floats

SHOT_STEPS = 50
TIERS = {"train": 80, "validation": 40, "holdout": 80}  # shots
MAX_RAMP = 5.0


def _wander(random: np.random.Generator, low: list[float], high: list[float], pace: float) -> Iterator[Floats]:
    """A random walk that reflects off the box, and so visits all of it evenly."""
    position = random.uniform(0, 2, len(low))
    while True:
        position += random.normal(0, pace, len(low))
        yield low + np.subtract(high, low) * abs(position % 2 - 1)


def heating_schedule(x: Floats) -> list[float]:
    """The breeder's conventional controller: a linear schedule, within the ramp limit."""
    density, current, last_power = map(float, x)
    wanted = 20.8 + 1.45 * (density - 8) - 1.8 * (current - 8)
    return [min(max(wanted, last_power - MAX_RAMP, 0.0), last_power + MAX_RAMP, 40.0)]


class Breeder:
    """A tokamak whose density and current drift. After each step it is known what power was needed."""

    columns = ("density", "current", "last_power", "power")

    def __init__(self, random: np.random.Generator) -> None:
        self.random = random
        self.drift = _wander(random, [4, 6], [12, 10], pace=0.04)
        self.density, self.current = next(self.drift)
        self.last_power = self._needed()

    def sense(self) -> Floats:
        return np.array([self.density, self.current, self.last_power], dtype=np.float32)

    def act(self, power: float) -> float:
        needed = self._needed() + self.random.normal(0, 0.25)
        self.last_power = power
        self.density, self.current = next(self.drift)
        return needed

    def row(self) -> list[float]:
        x = self.sense()
        return [*x, self.act(heating_schedule(x)[0])]

    def _needed(self) -> float:
        return float(20 * (self.density / 8) ** 0.6 * (8 / self.current) ** 0.7 + 1.6 * np.cos(0.8 * self.density))


class Burner:
    columns = ("plug_field", "helium_share", "beam_power", "fuel_rate", "availability")

    def __init__(self, random: np.random.Generator) -> None:
        self.random = random
        self.drift = _wander(random, [20, 0.2, 60], [28, 0.5, 140], pace=0.1)

    def row(self) -> list[float]:
        field, helium, beam = next(self.drift)
        fuel = 14 * (beam / 100) ** 0.8 * (24 / field) + 2.5 * (helium - 0.35) + self.random.normal(0, 0.2)
        availability = 0.93 - 0.006 * (field - 24) - 0.0004 * (beam - 100) + self.random.normal(0, 0.002)
        return [field, helium, beam, fuel, availability]


def write_tables(folder: Path) -> None:
    """Each machine's three tables. No shot is in two of them."""
    folder.mkdir()
    machines: dict[str, type[Breeder | Burner]] = {"breeder": Breeder, "burner": Burner}
    for name, machine in machines.items():
        random, first = np.random.default_rng(0), 0
        for tier, shots in TIERS.items():
            rows = []
            for shot in range(first, first + shots):
                plant = machine(random)
                rows += [[shot, *plant.row()] for _ in range(SHOT_STEPS)]
            header = ",".join(("shot", *machine.columns))
            np.savetxt(folder / f"{name}-{tier}.csv", rows, fmt="%.7g", delimiter=",", header=header, comments="")
            first += shots
