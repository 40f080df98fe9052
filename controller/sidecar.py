"""`interlock pull`: keeps `current/` in step for a controller in another language."""

import argparse
import contextlib
import json
import signal
import sys
import threading
import time
from pathlib import Path
from typing import Any

from interlock.controller.config import BadControllerConfig, Config
from interlock.controller.installed import Installed
from interlock.controller.puller import Puller
from interlock.controller.release import Refused
from interlock.controller.trust import Unreachable

DONE, REFUSED, BAD_USAGE = 0, 1, 2

# The application writes this beside controller.yaml, and the report then tells what it runs, not what is on the disk.
LOADED_FILE = "loaded.json"
_LOADED = {"serial": int, "model": str, "error": str, "steps": int, "model_steps": int, "rejections": dict}


def pull(path: Path, once: bool = False, revert: bool = False, resume: bool = False) -> int:
    """Returns the exit code."""
    try:
        if revert and resume:
            raise BadControllerConfig("--revert and --resume undo each other; give one")
        puller = Puller(Config.read(path))
        with contextlib.closing(puller.link):
            if revert:
                installed = puller.revert()
                print(f"reverted: {_sentence(installed)}", flush=True)
                print("The model that was left stays out until `interlock pull --resume`.", flush=True)
                puller.send_report(_report(puller, installed, ""))
                return DONE
            if resume:
                puller.resume()
            return _cycle(puller, [])[0] if once or resume else _serve(puller)
    except (BadControllerConfig, Refused, OSError) as error:
        print(f"interlock: {error}", file=sys.stderr)
        return REFUSED if isinstance(error, Refused) else BAD_USAGE


def _serve(puller: Puller) -> int:
    stop, said = threading.Event(), list[str]()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    while not stop.is_set():
        due = time.monotonic() + puller.config.poll
        said = _cycle(puller, said)[1]
        stop.wait(max(0.0, due - time.monotonic()))
    return DONE


def _cycle(puller: Puller, said: list[str]) -> tuple[int, list[str]]:
    """One pull and one report. Prints what has changed since the cycle before."""
    installed = None
    try:
        installed = puller.pull()
        error, code = installed.problem, REFUSED if installed.problem else DONE
    except (Refused, Unreachable, OSError) as cause:
        error, code = str(cause), REFUSED if isinstance(cause, Refused) else BAD_USAGE
        with contextlib.suppress(Refused, OSError):
            installed = puller.shelf.read()
    report = _report(puller, installed, error)
    state = _sentence(installed) + ("; held by --revert" if report["held"] else "")
    unsent = puller.send_report(report)
    trouble = error or unsent
    if state not in said:
        print(state, flush=True)
    if trouble and trouble not in said:
        print(f"interlock: {trouble}", file=sys.stderr, flush=True)
    return code, [state, trouble]


def _sentence(installed: Installed | None) -> str:
    if installed is None:
        return "no release is installed"
    release, model = installed.release, installed.model
    what = f"{model.name} ({model.id})" if model else "no model, so the fallback acts"
    return f"{release.slot}, release {release.serial}: {what}{' as a canary' if installed.canary else ''}"


def _report(puller: Puller, installed: Installed | None, error: str) -> dict[str, Any]:
    path = puller.config.folder / LOADED_FILE
    try:
        loaded = json.loads(path.read_bytes())
        loaded = {key: loaded[key] for key in _LOADED if key in loaded or key in ("serial", "model")}
        if any(type(value) is not _LOADED[key] for key, value in loaded.items()):
            raise TypeError
    except FileNotFoundError:
        return puller.describe(installed, installed.model.id if installed and installed.model else "", error)
    except OSError, ValueError, LookupError, TypeError:
        loaded = {"serial": None, "model": "", "error": f"{path} must be a JSON object with `serial` and `model`"}
    report = puller.describe(installed, loaded["model"], "; ".join(filter(None, [error, loaded.pop("error", "")])))
    return report | loaded | {"in_step": report["in_step"] and loaded["serial"] == report["serial"]}


def main() -> None:
    """The `interlock` command of the controller's own distribution."""
    parser = argparse.ArgumentParser(prog="interlock", description="The machine's side of Interlock.")
    command = parser.add_subparsers(required=True, metavar="COMMAND").add_parser("pull", help=__doc__)
    command.add_argument("--config", "-c", type=Path, default=Path("controller.yaml"), help="From `interlock enroll`.")
    command.add_argument("--once", action="store_true", help="Pull once and exit.")
    command.add_argument("--revert", action="store_true", help="Go back one model, with no daemon, and hold.")
    command.add_argument("--resume", action="store_true", help="Lift the hold of --revert, and pull once.")
    given = parser.parse_args()
    sys.exit(pull(given.config, given.once, given.revert, given.resume))
