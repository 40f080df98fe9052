"""Looks a site over without changing it, and says how to mend what it finds."""

import contextlib
import ctypes
import os
import shlex
import shutil
import sqlite3
import ssl
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from interlock.artifacts.confine.client import confinement_problem, run
from interlock.artifacts.confine.job import Job, Warmth
from interlock.artifacts.dataset import Dataset
from interlock.artifacts.errors import BadCandidate, BadEnvironment, InterlockError
from interlock.artifacts.keys import ROOT_KEY_FILE, SIGNING_FILE, keys_folder, load_keys
from interlock.artifacts.releases import Repository
from interlock.controller.durable import is_there
from interlock.daemon.chain import BrokenChain, differences_in_play
from interlock.daemon.client import daemon_runs
from interlock.daemon.configuration import load_slots
from interlock.daemon.installation import STATE
from interlock.daemon.ledger import FROM_A_BACKUP, empty_ledger
from interlock.daemon.permissions import Account, others_who_may
from interlock.daemon.reader import Reader
from interlock.daemon.site import Site, load_site
from interlock.daemon.state import StateFolder
from interlock.daemon.terminal import when
from interlock.daemon.webhook import read_key
from interlock.gates.holdout import HoldoutPolicy
from interlock.gates.policy import SlotPolicy

Level = Literal["ok", "warn", "fail"]

LOW_DISK, NO_DISK = 2 << 30, 256 << 20
ROOT_NOTICE = 90 * 86400
_NETWORK_DISKS = ("nfs", "nfs4", "cifs", "smb3", "9p", "fuse.sshfs", "ceph", "fuse.glusterfs")
_CLOCK_UNSYNCHRONISED = 5

# It exits with 0 only if the file and the network are both closed to it.
_ESCAPE = """
import socket, sys
for what, attempt in ("read a private file", lambda: open(sys.argv[1])), ("open a socket", socket.socket):
    try:
        attempt()
    except OSError:
        continue
    sys.exit(f"it could {what}")
"""


@dataclass(frozen=True)
class Finding:
    topic: str
    level: Level
    message: str
    mend: str = ""


Said = tuple[Level, str, str]  # a level, what is so, and how to mend it


def examine(config: Path | None, now: float) -> Iterator[Finding]:
    try:
        site = load_site(config)
    except InterlockError as error:
        yield Finding("config", "fail", str(error), "mend that first; the other checks need the site file")
        return
    doctor = _Doctor(site, now)
    topics: list[Callable[[], Iterator[Said]]] = [
        *(doctor.config, doctor.data, doctor.permissions, doctor.confinement),
        *(doctor.keys, doctor.ledger, doctor.clock, doctor.disk, doctor.daemon),
    ]
    for topic in topics:
        try:
            yield from (Finding(topic.__name__, *said) for said in topic())
        except PermissionError as error:
            yield Finding(topic.__name__, "warn", f"not checked: you may not open {error.filename}", "run it with sudo")
        except (InterlockError, OSError, sqlite3.Error) as error:
            yield Finding(topic.__name__, "fail", str(error), "mend what this names, and run doctor again")


def _existing(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if is_there(each))


class _Doctor:
    def __init__(self, site: Site, now: float) -> None:
        self.site, self.now, self.state = site, now, StateFolder(site.state)
        self.slots: list[SlotPolicy] = []
        self.keys_folder = keys_folder(site.keys, site.state)
        self.service = Account.of(site.state.stat().st_uid if site.state.exists() else os.geteuid())

    def config(self) -> Iterator[Said]:
        self.slots = list(load_slots(self.site).values())
        yield "ok", f"the site file and its slots are valid: {', '.join(slot.name for slot in self.slots)}", ""
        if self.site.webhook:
            self.site.webhook.secret.open("rb").close()
            read_key(self.site.webhook.secret)
        if tls := self.site.tls:
            try:
                ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(tls.certificate, tls.key, password="")
            except (ssl.SSLError, FileNotFoundError) as error:
                yield (
                    "fail",
                    f"tls: the certificate and key cannot be used: {error}",
                    "give a matching pair, in PEM form",
                )

    def data(self) -> Iterator[Said]:
        if not self.slots:
            yield "warn", "not checked: the slots could not be read", "mend the config first"
        for slot in self.slots:
            for path in _tables(slot):
                with contextlib.suppress(FileNotFoundError, IsADirectoryError):  # the review names these
                    path.open("rb").close()
            dataset = Dataset(slot, rehearsal=False)
            problems = dataset.review() or _too_thin(slot, dataset)
            for problem in problems:
                yield "fail", f"{slot.name}: {problem}", "mend the table or the slot; the daemon notices by itself"
            if not problems:
                tables = {tier: getattr(dataset, tier) for tier in ("train", "validation", "holdout", "ood")}
                sizes = [f"{tier} has {len(table):,} rows" for tier, table in tables.items() if table is not None]
                yield "ok", f"{slot.name}: {', '.join(sizes) or 'it has no tables'}", ""

    def permissions(self) -> Iterator[Said]:
        if not self.slots:
            yield "warn", "not checked: the slots could not be read", "mend the config first"
            return
        found = list(self._permissions())
        yield from found or [
            ("ok", f"the service ({self.service.name}) has what it needs, and its secrets are closed", "")
        ]

    def _permissions(self) -> Iterator[Said]:
        site, service = self.site, self.service
        if is_there(self.state.ledger) and not site.inbox.is_dir():
            yield "fail", f"the inbox {site.inbox} is missing", "mount it, or make it again"
        slot_folders = [folder for slot in self.slots if is_there(folder := site.inbox / slot.name)]
        for folder in (_existing(site.state), _existing(site.inbox), *slot_folders):
            if not service.may(folder, os.W_OK):
                yield "fail", f"{service.name} cannot write in {folder}", f"chown {service.name} {_typed(folder)}"
        if is_there(self.state.ledger) and not service.may(self.state.ledger, os.W_OK):  # as after a restore by root
            mend = f"chown -R {service.name} {_typed(site.state)}"
            yield "fail", f"{service.name} cannot write {self.state.ledger}", mend
        secrets = ([site.webhook.secret] if site.webhook else []) + ([site.tls.key] if site.tls else [])
        for path in (*site.slot_files(), *(path for slot in self.slots for path in _tables(slot)), *secrets):
            if is_there(path) and not service.may(path, os.R_OK):
                mend = f"chgrp {service.group} {_typed(path)}; chmod g+r {_typed(path)}"
                yield "fail", f"{service.name} cannot read {path}", mend
        for slot in self.slots:
            holdout = slot.data.holdout
            if holdout and holdout.resolve().is_relative_to(site.inbox.resolve()):
                yield "fail", f"{slot.name}: the holdout is in the inbox", f"move {holdout} out of authors' reach"
            elif holdout and is_there(holdout) and (who := others_who_may(holdout, os.R_OK, site.inbox, service)):
                yield "warn", f"{slot.name}: {who} can read the holdout", _close(holdout, service)
        for path in (
            *secrets,
            self.keys_folder / SIGNING_FILE,
            self.keys_folder / ROOT_KEY_FILE,
            self.state.sealed.folder,
        ):
            if path.exists() and (who := others_who_may(path, os.R_OK, site.inbox, service)):
                yield "fail", f"{who} can read {path}", _close(path, service)
        for path in (*site.slot_files(), site.state):
            if is_there(path) and (who := others_who_may(path, os.W_OK, site.inbox, service)):
                yield "fail", f"{who} can change {path}, and so what passes", f"chmod go-w {_typed(path)}"

    def confinement(self) -> Iterator[Said]:
        mend = "until then only ONNX files without a recipe can be judged"
        if problem := confinement_problem():
            yield "fail", problem, f"boot or configure the machine so; {mend}"
            return
        with tempfile.TemporaryDirectory() as folder, tempfile.NamedTemporaryFile() as private:
            job = Job([sys.executable, "-c", _ESCAPE, private.name], folder, folder, seconds=120, memory=1 << 30)
            try:
                run(job, Warmth.NUMPY, "doctor", "a confined child")
            except BadCandidate as error:
                yield "fail", error.message, f"allow seccomp and Landlock in this container or unit; {mend}"
            else:
                yield "ok", "a confined child ran, and could open neither a private file nor a socket", ""

    def keys(self) -> Iterator[Said]:
        if not is_there(signing := self.keys_folder / SIGNING_FILE):
            if is_there(self.state.ledger):
                yield "fail", f"{signing} is missing", "restore it from a backup; new keys cut off every controller"
            else:
                yield "ok", "there are none yet; the first run makes them", ""
            return
        signing.open("rb").close()
        keys = load_keys(self.keys_folder)
        expires = keys.root.expires.timestamp()
        level: Level = "fail" if expires < self.now else "warn" if expires < self.now + ROOT_NOTICE else "ok"
        mend = "" if level == "ok" else "interlock rotate-keys --root-key FILE, and restart the daemon"
        yield level, f"root version {keys.root.version} is valid until {when(expires)}", mend
        for slot in self.slots:
            if is_there(self.state.releases / slot.name):
                until = Repository(self.state.releases, slot.name, keys).expiry().get("timestamp", 0)
                if until < self.now:
                    what = f"expired at {when(until)}" if until else "is damaged, or not signed with these keys"
                    yield "fail", f"{slot.name}: the release {what}", "start or reload the daemon, which signs it again"

    def ledger(self) -> Iterator[Said]:
        if not is_there(self.state.ledger):
            yield "ok", "there is none yet; the first run makes it", ""
            return
        self.state.store.require_known_format()
        try:
            with contextlib.closing(self._reader()) as reader, contextlib.closing(empty_ledger()) as empty:
                reader.db.execute("BEGIN")
                edited = next(differences_in_play(reader.db, empty), None)
        except (BrokenChain, BadEnvironment, sqlite3.DatabaseError) as error:
            yield "fail", str(error), f"if `interlock audit` too finds it damaged, {FROM_A_BACKUP}"
            return
        if edited:
            yield "fail", edited, "start the daemon, which undoes the edit, and then run `interlock audit`"
        else:
            yield "ok", "what is in play follows from its records; `interlock audit` checks the rest", ""

    def clock(self) -> Iterator[Said]:
        latest = Path(__file__).stat().st_mtime
        unreadable = (FileNotFoundError, BadEnvironment, sqlite3.Error, ValueError)  # the ledger's own topic tells
        with contextlib.suppress(*unreadable), contextlib.closing(self._reader()) as reader:
            latest = max([latest, *(record.at for record in reader.records(after=reader.head()[0] - 1))])
        if self.now < latest - 60:
            message = f"it is {when(self.now)} here, and Interlock was installed or last wrote at {when(latest)}"
            yield "fail", message, "set the clock; releases expire by it"
        elif ctypes.CDLL(None).adjtimex(ctypes.create_string_buffer(512)) == _CLOCK_UNSYNCHRONISED:
            message = f"it is {when(self.now)}, and nothing keeps the clock right"
            yield "warn", message, "run an NTP or PTP client against the source that the controllers use"
        else:
            yield "ok", f"it is {when(self.now)}", ""

    def disk(self) -> Iterator[Said]:
        for name, folder in (("state", _existing(self.site.state)), ("inbox", _existing(self.site.inbox))):
            free = shutil.disk_usage(folder).free
            level: Level = "fail" if free < NO_DISK else "warn" if free < LOW_DISK else "ok"
            mend = "" if level == "ok" else "free some room: clear the inbox of old candidates, or shorten `retention`"
            yield level, f"the {name} has {free / 2**30:.1f} GiB free", mend
        kind = _file_system(_existing(self.site.state))
        if kind in _NETWORK_DISKS:
            yield "fail", f"the state is on {kind}, where SQLite's locks do not hold", "move it to a local disk"
        elif kind in ("tmpfs", "ramfs"):
            yield "warn", f"the state is on {kind}, and would not outlast a power cut", "move it to a local disk"

    def daemon(self) -> Iterator[Said]:
        if not daemon_runs(self.site.state):
            start = "systemctl start interlock" if self.site.state == "/" / STATE else "interlock run"
            yield "warn", "it is not running", start
            try:
                self.site.open_port().close()
            except OSError as error:
                yield "fail", f"it could not listen on {self.site.listen}: {error.strerror}", "change `listen`"
            return
        with contextlib.closing(self._reader()) as reader:
            alerts = reader.notes("alert")
        yield "ok", "it is running" + ("" if alerts else ", with no alerts"), ""
        for (slot, _), alert in alerts.items():
            yield "warn", f"{slot or 'site'}: {alert['message']}", f"see the runbook, under the kind `{alert['kind']}`"

    def _reader(self) -> Reader:
        self.state.ledger.open("rb").close()  # SQLite would not say that this is a matter of permission
        return Reader.open(self.state.ledger)


def _tables(slot: SlotPolicy) -> list[Path]:
    return [value for _, value in slot.data if isinstance(value, Path)]


def _too_thin(slot: SlotPolicy, dataset: Dataset) -> list[str]:
    policies = [each for each in slot.gates.sequence.values() if isinstance(each, HoldoutPolicy) and not each.waive]
    if not policies or (holdout := dataset.holdout) is None:
        return []
    needed = max(policy.min_rows for policy in policies)
    inside = sum(int(slot.signature.regime.contains(chunk.x).sum()) for chunk, _ in holdout.chunks())
    return [f"the holdout has {inside:,} rows inside the regime, and {needed:,} are needed"] if inside < needed else []


def _close(path: Path, service: Account) -> str:
    return f"chgrp {service.group} {_typed(path)}; chmod o-rwx {_typed(path)}"


def _typed(path: Path) -> str:
    """As it can be pasted into a shell."""
    return shlex.quote(str(path.resolve()))


def _file_system(path: Path) -> str:
    device = path.stat().st_dev
    mounts = (line.split() for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines())
    wanted = f"{os.major(device)}:{os.minor(device)}"
    return next((fields[fields.index("-") + 1] for fields in mounts if fields[2] == wanted), "")
