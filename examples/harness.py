"""What the demos share: a real daemon in a child process, and a check of each outcome."""

import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Collection
from contextlib import closing
from pathlib import Path
from typing import Any, Self

import click

from interlock.artifacts.confine.libc import PR_SET_PDEATHSIG, prctl
from interlock.artifacts.errors import BadEnvironment, Refused
from interlock.daemon.client import daemon_runs
from interlock.daemon.reader import Reader
from interlock.daemon.site import load_site
from interlock.daemon.state import StateFolder
from interlock.daemon.views import candidate_view, status_view

INTERLOCK = (sys.executable, "-P", "-c", "from interlock.daemon.cli import main; main()")
PATIENCE = 600.0


def heading(text: str) -> None:
    click.secho(f"\n{text}", bold=True)


def expect(held: object, what: str) -> None:
    """Ends the demo with exit code 1 unless `what` came about."""
    if not held:
        raise Refused(f"the demo went wrong: expected {what}")


def free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


class Daemon:
    """`interlock run` on the folder's interlock.yaml, for the length of a `with` block. It dies with this process."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.log = folder, folder / "daemon.log"
        self.site = load_site(folder / "interlock.yaml")
        self.state = StateFolder(self.site.state)

    def __enter__(self) -> Self:
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                [*INTERLOCK, "run"],
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                preexec_fn=lambda: prctl(PR_SET_PDEATHSIG, signal.SIGTERM),
            )
        try:
            self.until(lambda: daemon_runs(self.state.root), "the daemon to start")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.process.terminate()
        try:
            self.process.wait(20)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()

    def until[T](self, condition: Callable[[], T | None], what: str, seconds: float = PATIENCE) -> T:
        """The first true value that `condition` gives."""
        deadline = time.monotonic() + seconds
        while not (value := condition()):
            if self.process.poll() is not None:
                raise BadEnvironment(f"the daemon stopped:\n{self.log.read_text()[-2000:]}")
            expect(time.monotonic() < deadline, f"{what} within {seconds:g} s")
            time.sleep(0.05)
        return value

    def command(self, *arguments: str, quiet: bool = False) -> None:
        """Runs `interlock ARGUMENTS` in the site's folder, and prints what a person who typed it would see."""
        typed = shlex.join(["interlock", *arguments])
        done = subprocess.run([*INTERLOCK, *arguments], cwd=self.folder, capture_output=True, text=True)
        if not quiet:
            click.secho(f"  $ {typed}", fg="cyan")
            click.echo("".join(f"  {line}".rstrip() + "\n" for line in done.stdout.splitlines()), nl=False)
        expect(done.returncode == 0, f"`{typed}` to succeed; it said: {done.stderr.strip()}")

    def drop(self, slot: str, candidate: Path) -> None:
        """Copies a candidate's folder to the inbox under a hidden name, and then renames it, as rsync would."""
        inbox = self.site.inbox / slot
        shutil.copytree(candidate, inbox / f".{candidate.name}").rename(inbox / candidate.name)

    def status(self) -> dict[str, Any]:
        """What `status --json` prints."""
        with closing(Reader.open(self.state.ledger)) as reader:
            return status_view(reader)

    def show(self, name: str) -> dict[str, Any] | None:
        """What `show --json` prints, or None if no candidate of this name has been received."""
        with closing(Reader.open(self.state.ledger)) as reader:
            reader.db.execute("BEGIN")
            rows = [row for row in reader.listing() if row["name"] == name]
            return candidate_view(reader, self.state.store, reader.find(rows[-1]["id"])) if rows else None

    def judged(self, names: Collection[str]) -> dict[str, dict[str, Any]]:
        """As `show`, for those that have a verdict. Raises BadEnvironment if this machine cannot reach one."""
        with closing(Reader.open(self.state.ledger)) as reader:
            rows = {row["name"]: row for row in reader.listing() if row["name"] in names}
            notes = reader.notes("progress")
        for name, row in rows.items():
            if (note := notes.get((row["slot"], row["id"]))) and note["blocked"]:
                raise BadEnvironment(f"{name} cannot be judged here: {note['step']}")
        return {name: view for name, row in rows.items() if row["state"] != "RECEIVED" and (view := self.show(name))}

    def verdict(self, name: str, seconds: float = PATIENCE) -> dict[str, Any]:
        return self.until(lambda: self.judged([name]).get(name), f"a verdict on {name}", seconds)

    def serve(self) -> None:
        """Returns on Ctrl-C."""
        heading(f"The daemon stays up at http://{self.site.listen}/ until Ctrl-C. In another terminal:")
        click.echo(f"  cd {shlex.quote(str(self.folder))} && interlock status")
        try:
            self.until(lambda: None, "Ctrl-C", float("inf"))
        except KeyboardInterrupt:
            click.echo()


def run_recipe(folder: Path, recipe: list[str], train: Path) -> None:
    """Trains a candidate as its author would, with the command that its candidate.yaml gives."""
    environment = os.environ | {"INTERLOCK_TRAIN": str(train), "OMP_NUM_THREADS": "1"}
    done = subprocess.run([sys.executable, *recipe[1:]], cwd=folder, env=environment, capture_output=True, text=True)
    expect(done.returncode == 0, f"the recipe of {folder.name} to run; it said: {done.stderr[-2000:]}")
