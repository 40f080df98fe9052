"""A worker's side of the trials: turns a job from the daemon into a watch for the observer."""

from collections.abc import Callable
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from interlock.controller.binding import Binding
from interlock.controller.prediction import Abstention
from interlock.daemon.manifest import table_path, thaw_once
from interlock.daemon.observer import Observer
from interlock.daemon.state import StateFolder
from interlock.daemon.watch import Watch, Watched

_observer = cache(Observer)


def observe(job: dict[str, Any], progress: Callable[[str], None]) -> dict[str, Any]:
    state = StateFolder(Path(job["state"]))
    model, incumbent = (each and _watched(state, *each) for each in (job["model"], job["incumbent"]))
    seat = job["seat"]
    watch = Watch(
        job["trial"],
        job["key"],
        thaw_once(job["manifest"], state).slot,
        model,
        incumbent,
        seat["position"],
        seat["at"],
        job["now"],
    )
    return _observer(state.root).observe(watch, progress).to_json()


def _watched(state: StateFolder, identity: str, model: dict[str, Any], manifest: str) -> Watched:
    return Watched(
        identity,
        model["onnx"],
        Binding.from_json(model["binding"]),
        Abstention.from_json(model["abstention"]),
        _distance(state, model["prepared"]),
        table_path(state, *model["train"]) if "train" in model else None,
        thaw_once(manifest, state).slot.signature.regimes,
    )


@lru_cache(maxsize=64)
def _distance(state: StateFolder, prepared: str) -> Any:
    return state.store.get_json(prepared)["training_distance"]
