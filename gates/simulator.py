"""A Gymnasium environment in a slot's terms: an observation is a row of inputs, and an action a row of commands."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from interlock.artifacts.errors import BadEnvironment
from interlock.controller.signature import Floats, Signature
from interlock.gates.slot_code import SlotCode


@dataclass(frozen=True)
class Simulator:
    """`name` is a registered id, `module:id` where importing the module registers it, or `module:factory`."""

    name: str
    code: SlotCode
    options: Mapping[str, Any] = field(default_factory=dict)

    def make(self, horizon: int) -> Any:
        """A new environment. A registered one takes `horizon` in place of its own time limit."""
        try:
            import gymnasium
        except ImportError:
            raise BadEnvironment("the rollout gate needs Gymnasium: pip install 'interlock[sim]'") from None
        self.code.activate()
        _, colon, factory = self.name.partition(":")
        if colon and all(part.isidentifier() for part in factory.split(".")):
            return self.code.load(self.name)(**self.options)
        return gymnasium.make(self.name, max_episode_steps=horizon, disable_env_checker=True, **self.options)


def observer(env: Any, signature: Signature) -> Callable[[Any], Any] | None:
    """What turns an observation into a row; None where it is one already."""
    from gymnasium import spaces

    space = env.observation_space
    if (size := spaces.flatdim(space)) != len(signature.inputs):
        raise BadEnvironment(
            f"the environment observes {size} numbers, and the slot has {len(signature.inputs)} inputs"
        )
    return None if isinstance(space, spaces.Box) and len(space.shape) == 1 else partial(spaces.flatten, space)


def actuator(env: Any, signature: Signature) -> Callable[[Floats], Sequence[Any]]:
    """What turns rows of commands into actions. Where the space is discrete, commands are rounded."""
    from gymnasium import spaces

    space, classes = env.action_space, signature.outputs[0].classes
    if classes:
        if not isinstance(space, spaces.Discrete) or space.n != len(classes):
            raise BadEnvironment(f"the environment's actions are {space}, and the slot has {len(classes)} classes")
        return lambda commands: list(commands[:, 0].astype(space.dtype) + space.start)
    nested = isinstance(space, spaces.Dict | spaces.Tuple)
    if (spaces.flatdim(space) if nested else int(np.prod(space.shape))) != len(signature.outputs):
        raise BadEnvironment(
            f"the environment's actions are {space}, and the slot has {len(signature.outputs)} outputs"
        )
    if nested:
        return lambda commands: [spaces.unflatten(space, row) for row in commands.copy()]
    whole = not np.issubdtype(space.dtype, np.floating)
    return lambda commands: list(
        (commands.round() if whole else commands).astype(space.dtype).reshape(-1, *space.shape)
    )
