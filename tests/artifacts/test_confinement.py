"""Candidates of our own making, against this test's own files, processes and loopback sockets."""

import errno
import os
import signal
import site
import socket
import subprocess
import sys
import textwrap
import time
import venv
from pathlib import Path

import pytest
from candidate_bench import Bench, failures, linear

from interlock.artifacts.confine import client, seccomp
from interlock.artifacts.confine.job import Job, Warmth
from interlock.artifacts.errors import BadCandidate, BadEnvironment

PRELUDE = """
import ctypes, os, resource, signal, socket, subprocess, sys, time
def refused(action, *arguments):
    try:
        action(*arguments)
    except OSError:
        return
    raise SystemExit(f"allowed: {action} {arguments}")
"""


def job_for(tmp_path, source, **settings):
    (folder := tmp_path / "job").mkdir(exist_ok=True)
    (folder / "job.py").write_text(PRELUDE + textwrap.dedent(source))
    return Job(["python", "job.py"], str(folder), str(folder), **{"seconds": 60, "memory": 2 << 30} | settings)


def confined(tmp_path, source, **settings):
    client.run(job_for(tmp_path, source, **settings), Warmth.NUMPY, "export", "the job")


def stopped(tmp_path, source, **settings):
    with pytest.raises(BadCandidate) as caught:
        confined(tmp_path, source, **settings)
    confined(tmp_path, "open('next', 'w').write('the next job runs')")
    return caught.value


def eventually(condition):
    deadline = time.monotonic() + 30
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.fixture
def secret(tmp_path):
    (path := tmp_path / "holdout.csv").write_text("sealed")
    return path


def test_a_refusal_that_does_not_happen_fails_the_job(tmp_path):
    assert "allowed" in stopped(tmp_path, "refused(open, 'job.py')").message


def test_files_outside_cannot_be_read_by_any_route(tmp_path, secret, monkeypatch):
    monkeypatch.setenv("PLANT_TOKEN", "sealed")
    with secret.open() as held:
        os.set_inheritable(held.fileno(), True)
        client._server.forget()  # the next server starts while the file is open and the variable is set
        source = f"""
            for path in ({str(secret)!r}, "../holdout.csv", "/proc/{os.getpid()}/fd/{held.fileno()}",
                         "/proc/{os.getpid()}/root{secret}", "/proc/self/root{secret}", "/proc/{os.getpid()}/environ",
                         "/proc/{os.getpid()}/mem", {__file__!r}):
                refused(open, path)
            refused(os.listdir, "..")
            refused(os.link, {str(secret)!r}, "hard")
            refused(os.symlink, {str(secret)!r}, "soft")
            refused(os.rename, {str(secret)!r}, "moved")
            refused(os.mkfifo, "pipe")
            for descriptor in range(3, 256):
                refused(os.fstat, descriptor)
            assert "sealed" not in str(os.environ)
            assert subprocess.run(["cat", {str(secret)!r}]).returncode == 1
            assert subprocess.run(["cat", "job.py"]).returncode == 0
        """
        confined(tmp_path, source)


def test_a_private_path_inside_a_readable_tree_is_carved_out(tmp_path):
    hidden, neighbour = pytest.__file__, str(Path(pytest.__file__).with_name("__main__.py"))
    confined(tmp_path, f"open({hidden!r})")
    confined(tmp_path, f"refused(open, {hidden!r}); open({neighbour!r}); import yaml, iniconfig", private=[hidden])


def test_only_source_files_of_the_checkout_can_be_read(tmp_path):
    root = Path(__file__).parents[2]
    source = (
        f"import interlock.gates.result; refused(open, '{root}/README.md'); refused(open, '{root}/controller/py.typed')"
    )
    if "site-packages" in client.__file__:
        pytest.skip("this is not an editable install")
    confined(tmp_path, source)


def test_a_layered_environment_works_and_a_checkout_on_its_path_shows_only_source(tmp_path):
    venv.create(home := tmp_path / "venv", symlinks=True)
    (library := tmp_path / "checkout/plantlib").mkdir(parents=True)
    (library / "__init__.py").touch()
    (library / "holdout.csv").touch()
    layers = [f"import site; site.addsitedir({folder!r})" for folder in site.getsitepackages()]
    (next(home.glob("lib/*/site-packages")) / "layers.pth").write_text("\n".join([*layers, str(library.parent)]))
    job = job_for(tmp_path, f"import plantlib, iniconfig; refused(open, '{library}/holdout.csv')")
    code = f"from interlock.artifacts.confine.client import *; run({job!r}, Warmth.NUMPY, 'export', 'the job')"
    subprocess.run([home / "bin/python", "-c", code], check=True)


def test_nothing_outside_can_be_changed(tmp_path, secret):
    before = secret.stat()
    source = f"""
        path = {str(secret)!r}
        for mode in "wa":
            refused(open, path, mode)
        refused(open, "../new", "w")
        refused(os.open, path, os.O_RDONLY | os.O_TRUNC)
        refused(os.truncate, path, 0)
        refused(os.unlink, path)
        refused(os.mkdir, "../folder")
        refused(os.setxattr, path, "user.mark", b"1")
        os.chmod(path, 0), os.chown(path, 1, 1), os.utime(path, (0, 0))
        import shutil, tempfile
        os.mkdir("inner"), shutil.copy2("job.py", "copy"), os.rename("copy", "inner/copy"), tempfile.TemporaryFile()
    """
    confined(tmp_path, source, readable=[str(secret)])
    after = secret.stat()
    assert (after.st_mode, after.st_uid, after.st_ctime_ns) == (before.st_mode, before.st_uid, before.st_ctime_ns)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["holdout.csv", "job"]


def test_no_server_can_be_reached(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as tcp, socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as local:
        local.bind(address := f"\0interlock-test-{os.getpid()}")
        source = f"""
            refused(socket.create_connection, {tcp.getsockname()})
            refused(lambda: socket.socket(type=socket.SOCK_DGRAM).sendto(b"x", {tcp.getsockname()}))
            refused(lambda: socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM).sendto(b"x", {address!r}))
            refused(lambda: socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b"x", {address!r}))
            refused(socket.socketpair()[0].connect, {address!r})
        """
        confined(tmp_path, source)
        for server, take in ((tcp, tcp.accept), (local, lambda: local.recv(1))):
            server.setblocking(False)
            with pytest.raises(BlockingIOError):
                take()


def test_other_processes_cannot_be_signalled_or_limited(tmp_path):
    with subprocess.Popen(["sleep", "100"]) as daemon:
        source = f"""
            refused(os.kill, {daemon.pid}, signal.SIGTERM)
            refused(os.kill, os.getppid(), signal.SIGKILL)
            from interlock.artifacts.confine.libc import pidfd_open
            refused(pidfd_open, {daemon.pid})
            refused(resource.prlimit, {daemon.pid}, resource.RLIMIT_NOFILE, (0, 0))
            import fcntl
            refused(fcntl.fcntl, 1, fcntl.F_SETOWN, {daemon.pid})
        """
        try:
            confined(tmp_path, source)
            assert daemon.poll() is None
        finally:
            daemon.kill()


@pytest.mark.parametrize("abi", [1, 2, 5])
def test_older_kernels_are_held_by_seccomp(tmp_path, secret, abi):
    with subprocess.Popen(["sleep", "100"]) as daemon:
        source = f"""
from pathlib import Path
from interlock.artifacts.confine import landlock, libc, seccomp
libc.prctl(libc.PR_SET_NO_NEW_PRIVS, 1)
landlock.restrict({abi}, Path.cwd(), [Path({str(secret)!r})], [])
seccomp.restrict(signals_are_scoped=False)
refused(os.kill, {daemon.pid}, signal.SIGTERM)
refused(os.open, {str(secret)!r}, os.O_RDONLY | os.O_TRUNC)
refused(os.truncate, {str(secret)!r}, 0)
refused(open, {__file__!r})
os.kill(os.getpid(), 0), open("own", "w")
"""
        try:
            subprocess.run([sys.executable, "-c", PRELUDE + source], cwd=job_for(tmp_path, "").folder, check=True)
        finally:
            daemon.kill()
    assert secret.read_text() == "sealed"


def verdict_of(program, architecture, number, *arguments):
    """A small interpreter of the filter, for the architecture that this machine is not."""
    words = {0: number, 4: architecture} | {16 + 8 * at: value for at, value in enumerate(arguments)}
    at = held = 0
    while (code := program[at][0]) != 0x06:
        _, equal, other, constant = program[at]
        held = words.get(constant, 0) if code == 0x20 else held & constant if code == 0x54 else held
        at += 1 + ((equal if held == constant else other) if code == 0x15 else 0)
    return program[at][3]


def test_the_aarch64_filter_gives_the_same_answers():
    program, arm = seccomp.program("aarch64", 77, False), 0xC00000B7
    allow, deny, unknown = 0x7FFF0000, 0x50000 | errno.EPERM, 0x50000 | errno.ENOSYS
    calls = {(63,): allow, (198,): deny, (117,): unknown, (129, 77): allow, (129, 1): deny, (157,): 0x50000}
    assert {call: verdict_of(program, arm, *call) for call in calls} == calls
    assert verdict_of(program, 0x40000028, 3) == 0x80000000


@pytest.mark.parametrize(
    ("source", "settings", "code"),
    [
        ("signal.signal(signal.SIGTERM, signal.SIG_IGN); time.sleep(100)", {"seconds": 0.3}, "time_limit"),
        ("while True: print('x' * 9999)", {"seconds": 0.3}, "time_limit"),
        ("bytearray(3 << 30)", {}, "crashed"),
        (
            "import mmap; m = mmap.mmap(-1, 900 << 20); m[::4096] = bytes(230400); time.sleep(30)",
            {"memory": 800 << 20},
            "memory_limit",
        ),
        ("[subprocess.Popen(['sleep', '30']) for _ in range(200)]; time.sleep(30)", {}, "processes_limit"),
        ("[open(str(n), 'wb').write(bytes(1 << 20)) for n in range(40)]", {"disk": 16 << 20}, "disk_limit"),
        (
            "import tempfile; kept = [tempfile.TemporaryFile() for _ in range(9)]\n"
            "[file.truncate(4 << 20) for file in kept]; time.sleep(30)",
            {"disk": 16 << 20},
            "disk_limit",
        ),
        ("[(os.mkdir('d'), os.chdir('d')) for _ in range(1500)]", {}, "disk_limit"),
        ("ctypes.string_at(0)", {}, "crashed"),
        ("sys.exit('No space left on device')", {}, "crashed"),
    ],
)
def test_a_job_past_a_limit_is_stopped_and_the_next_one_runs(tmp_path, source, settings, code):
    assert stopped(tmp_path, source, **settings).code == f"export.{code}"


LINGER = """
    if os.fork() == 0:
        os.setsid()
        if os.fork() == 0:
            open("pid.tmp", "w").write(str(os.getpid()))
            os.rename("pid.tmp", "pid")
            time.sleep(100)
        os._exit(0)
    while not os.path.exists("pid"):
        time.sleep(0.01)
"""


def test_a_process_pool_that_cannot_start_is_named_as_the_cause(tmp_path):
    assert "process pools cannot start" in stopped(tmp_path, "import multiprocessing; multiprocessing.Pool(2)").message


def test_no_descendant_outlives_its_job(tmp_path):
    confined(tmp_path, LINGER)
    assert not alive((tmp_path / "job/pid").read_text())


def test_no_descendant_outlives_the_worker(tmp_path):
    job = job_for(tmp_path, LINGER + "    time.sleep(100)")
    code = f"from interlock.artifacts.confine.client import *; run({job!r}, Warmth.NUMPY, 'export', 'the job')"
    with subprocess.Popen([sys.executable, "-c", code], start_new_session=True) as worker:
        eventually((tmp_path / "job/pid").exists)
        os.killpg(worker.pid, signal.SIGKILL)
    eventually(lambda: not alive((tmp_path / "job/pid").read_text()))


def test_a_server_that_died_is_replaced(tmp_path):
    confined(tmp_path, "")
    (server := client._server.running[0]).kill()
    server.wait()
    confined(tmp_path, "open('ran', 'w')")
    assert (tmp_path / "job/ran").exists()


def test_a_child_that_cannot_be_confined_blames_the_environment(tmp_path):
    with pytest.raises(BadEnvironment, match="could not be confined"):
        confined(tmp_path, "open('ran', 'w')", readable=[str(tmp_path / "absent")])
    assert not (tmp_path / "job/ran").exists()


def test_without_landlock_code_waits_and_onnx_still_runs(tmp_path):
    bench = Bench(tmp_path)
    folder = bench.candidate({"m.onnx": linear(), "w.safetensors": b"\2" + bytes(7) + b"{}"})
    code = f"""
import ctypes, struct, pytest
from pathlib import Path
from interlock.artifacts.confine.libc import *
rules = [(0x20, 0, 0, 0), (0x15, 0, 1, 444), (6, 0, 0, 0x50000 | {errno.ENOSYS}), (6, 0, 0, 0x7FFF0000)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
prctl(PR_SET_NO_NEW_PRIVS, 1), prctl(PR_SET_SECCOMP, 2, struct.pack("HP", 4, ctypes.addressof(code)))
from interlock.artifacts.errors import BadEnvironment
from interlock.artifacts.export import export_candidate
from interlock.gates.policy import load_slot
slot, folder = load_slot(Path("slot.yaml")), Path({str(folder)!r})
export_candidate(folder / "m.onnx", slot, None, Path("scratch"))
with pytest.raises(BadEnvironment, match="Landlock is not available"):
    export_candidate(folder / "w.safetensors", slot, None, Path("scratch"))
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


def test_a_recipe_sees_the_training_table_and_not_the_holdout(tmp_path):
    bench = Bench(tmp_path)
    source = f"import os; open(os.environ['INTERLOCK_TRAIN']).read()\nprint(open('{tmp_path}/holdout.csv').read())"
    export = bench.export(bench.candidate({"m.onnx": linear(), "train.py": source}, recipe="python train.py"))
    message = failures(bench.gate("reproducibility", export))["reproducibility.crashed"]
    assert "train.py:2: PermissionError" in message
    assert "runs confined" in message


@pytest.mark.parametrize(
    "spoil",
    [
        "pass",
        "open(reply, 'wb').write(__import__('pickle').dumps(print))",
        "open(reply, 'w').write('[' * 100000)",
        "os.mkdir(reply)",
        "open(reply, 'w').write('{}')",
        "open(reply, 'w').write('{}'); open(sys.argv[1] + '/model.onnx', 'w').write('junk')",
    ],
)
def test_a_malformed_reply_is_refused(tmp_path, spoil):
    bench = Bench(tmp_path)
    source = f"import os, sys\nreply = sys.argv[1] + '/reply.json'\n{spoil}\nos._exit(0)"
    files = {"w.safetensors": b"\2" + bytes(7) + b"{}", "net.py": source}
    assert bench.refusal(bench.candidate(files, factory="net:build")).code == "export.malformed"
