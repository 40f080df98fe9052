"""A simulated six-joint arm: policies cloned from a teacher, and certified in one look."""

from importlib.util import find_spec
from pathlib import Path

from interlock.artifacts.errors import BadEnvironment


def run(folder: Path) -> int:
    """`interlock demo arm`, with its site in `folder`."""
    if not (find_spec("gymnasium") and find_spec("mujoco")):
        raise BadEnvironment("the arm demo needs Gymnasium and MuJoCo: pip install 'interlock[sim]'")
    from interlock.examples.arm.story import tell

    return tell(folder)
