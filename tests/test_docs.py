"""What the pages point to must exist: files, headings, commands and their options."""

import re
from pathlib import Path

import pytest
from click.testing import CliRunner

from interlock.daemon.cli import load_commands

ROOT = Path(__file__).parents[1]
PAGES = sorted(str(path.relative_to(ROOT)) for path in (*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")))
BLOCKS = re.compile(r"^```.*?^```$", re.DOTALL | re.MULTILINE)
COMMAND = re.compile(r"(?:^|`|bin/|sudo |&& )interlock (?:shadow )?([a-z][a-z-]*)([^`\n#&|]*)", re.MULTILINE)


def prose(path):
    return BLOCKS.sub("", path.read_text(encoding="utf-8"))


def anchors(path):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.+)$", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(page, link):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("name", PAGES)
def test_relative_links_and_named_files_resolve(name):
    page = ROOT / name
    links = [link for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)) if "://" not in link]
    files = re.findall(r"(?<![\w/.])(?:tests|benchmarks|configs|daemon|gates)/[\w/-]+\.(?:py|ya?ml)", page.read_text())
    assert not [link for link in links if not resolves(page, link)]
    assert not [file for file in files if not (ROOT / file).exists()]


def test_the_readme_leads_to_every_page():
    linked = set(re.findall(r"\]\((docs/[^)#]+)", prose(ROOT / "README.md")))
    assert not {name for name in PAGES if name.startswith("docs/")} - linked


def test_every_command_and_option_that_a_page_shows_exists():
    found = load_commands().commands
    found = found | found["shadow"].commands
    known = {name: {option for each in command.params for option in each.opts} for name, command in found.items()}
    for name in PAGES:
        text = (ROOT / name).read_text(encoding="utf-8").replace("\\\n", " ")
        for command, rest in COMMAND.findall(text):
            assert command in known, f"{name}: interlock {command}"
            assert set(re.findall(r"(?<!\S)--[a-z-]+", rest)) <= known[command], f"{name}: {command}{rest}"


def test_the_list_of_commands_cuts_no_summary_short():
    listing = CliRunner().invoke(load_commands(), ["--help"], terminal_width=78).output.partition("Commands:")[2]
    assert "rollback" in listing
    assert "..." not in listing
