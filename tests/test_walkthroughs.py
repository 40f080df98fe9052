"""Runs each walk-through's commands as they stand, and looks for the output that its page shows."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from sites import free_port

PAGES = Path(__file__).parents[1] / "docs" / "walkthroughs"
FILES = {
    "gas-turbine": "gas_turbine/*.csv",
    "go1": "robots/go1_policy.onnx",
    "qlknn": "qlknn/qlknn*",
    "turbofan": "cmapss/*.txt",
}
MARK = "@@ exit"


def steps(page):
    """Each block of commands, with the exit code and the lines of output that the page gives for it."""
    found = []
    for kind, text in re.findall(r"^```(sh|text)\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE):
        if kind == "sh":
            found.append((text, int(text.rstrip().endswith("# exits 1")), []))
        else:
            found[-1][2].extend(text.splitlines())
    return found


def run(blocks, folder):
    # Other tests run daemons too, so the site is moved to a free port.
    between = f'echo "{MARK} $?"\nsed -i s/:9464/:{free_port()}/ site/interlock.yaml 2> /dev/null\n'
    (folder / "script.sh").write_text("".join(block + between for block in blocks))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with (folder / "output").open("w") as output:
        options = {"cwd": folder, "stdout": output, "stderr": output, "start_new_session": True}
        shell = subprocess.Popen(["bash", "script.sh"], env=os.environ | {"PATH": path}, **options)
    try:
        shell.wait(900)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
    return re.findall(rf"(.*?)^{MARK} (\d+)\n", (folder / "output").read_text(), re.DOTALL | re.MULTILINE)


def test_every_page_is_run():
    assert {page.stem for page in PAGES.glob("*.md")} == FILES.keys()


@pytest.mark.slow
@pytest.mark.parametrize("name", FILES)
def test_the_commands_do_what_the_page_says(name, shared, tmp_path):
    for file in shared.glob(FILES[name]):
        (tmp_path / file.name).write_bytes(file.read_bytes())
    blocks = steps(PAGES / f"{name}.md")
    results = run([commands for commands, _, _ in blocks], tmp_path)
    for (commands, code, shown), (output, status) in zip(blocks, results, strict=True):
        assert int(status) == code and "Traceback" not in output, f"{commands}\n{output}"
        lines = iter(output.splitlines())
        for line in shown:
            pattern = ".*".join(re.escape(part.strip()) for part in line.split("..."))
            assert any(re.fullmatch(pattern, each.strip()) for each in lines), f"{line!r} is not in\n{output}"
