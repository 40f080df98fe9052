import pytest
from pydantic import Field

from interlock.artifacts.errors import BadConfig
from interlock.artifacts.yamlfile import Document, Interval, RelativePath, Schema, Seconds
from interlock.artifacts.yamltext import MAX_BYTES


class Inner(Schema):
    limit: float = Field(1.0, gt=0)
    why: str = ""


class Settings(Schema):
    inner: Inner = Field(default_factory=Inner)
    rows: int = 1
    on: bool = False
    wait: Seconds = 0
    span: Interval = (0, 1)
    names: tuple[str, ...] = ()
    file: RelativePath | None = None


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "a.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
        return Document.read(tmp_path / "a.yaml").validate(Settings)

    return read


CLEAN = "rows: 1000\ninner:\n  limit: 0.001\nnames: [a]\n"


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("0.001", "1e-3"),
        CLEAN.replace("0.001", '"0.001"'),
        CLEAN.replace("1000", "1e3"),
        CLEAN.replace("1000", "1_000"),
        CLEAN.replace("[a]", "a"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(" ", "\xa0"),
        CLEAN.replace("  ", "\t").replace("[a]", "\n\t-\ta\t# one"),
        CLEAN.replace(": ", ":\t"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        f"---\n{CLEAN}...\n",
        CLEAN.replace("  limit: 0.001", "  <<: {limit: 5}\n  limit: 0.001"),
    ],
)
def test_ordinary_ways_to_type_a_file_give_the_clean_result(read, content):
    assert read(content) == Settings(rows=1000, inner=Inner(limit=0.001), names=("a",))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("rows: 1\ninner:\n  limit: .nan", r"a.yaml:3: inner.limit = .nan: must be a finite number"),
        ("rows: 1\ninner:\n  limit: inf", r"a.yaml:3: inner.limit = inf: must be a finite number"),
        ("rows: 1\ninner:\n  limit: -1", r"a.yaml:3: inner.limit = -1: must be greater than 0"),
        ("rows: 1\ninner:\n  limt: 1", r"a.yaml:3: inner.limt = 1: unknown key; did you mean 'limit'"),
        ("inner:\n  limit: 1\n  limit: 2", r"a.yaml:3: limit is given twice; also at .*a.yaml:2"),
        ("inner:\n  limit:", r"a.yaml:2: inner.limit: has no value"),
        ("inner:\n  limit: 0,5", "with a decimal point"),
        ("inner: {limit: 0,5}", "write decimals as 0.5"),
        ("inner: {why: Vendor model, no recipe}", "quote text"),
        ("inner:\n  limit:1", "a space after each colon"),
        ("Rows: 3", "did you mean 'rows'"),
        ("rows: 1.000", "no separator of thousands"),
        ("rows: 1.5", "whole number"),
        ("rows: 1.55e1", "fractional"),
        ("on: maybe", "true or false"),
        ("span: [0,5, 2]", r"\[low, high\], with decimal points"),
        ("span: [2, 1]", r"\[low, high\]"),
        ("span: FILL_IN", "yours to fill in"),
        ("span: [0, FILL_IN]", "yours to fill in"),
        ("span: [0, 1e39]", r"span\[1\]"),
        ("wait: 1:30", "write a duration"),
        ("wait: 1 month", "write a duration"),
        ('file: "a\\0b"', "null character"),
        ("inner:\n  why: a\n\tlimit: 1", "a.yaml:3: .*not tabs"),
        ("```yaml\nrows: 1\n```", "Markdown fence"),
        ("names: [caf\xe9]".encode("cp1252"), "save it as UTF-8"),
        ("# nothing\n", "is empty"),
        ("- a\n", "must hold `key: value` lines"),
        ("rows: 1\n---\nrows: 2", "another document"),
    ],
)
def test_a_mistake_is_refused_by_its_line_key_and_cause(read, content, message):
    with pytest.raises(BadConfig, match=message):
        read(content)


def test_text_stays_text(read):
    assert read("names: [no, 010, 1e3, 12:30, 'null']").names == ("no", "010", "1e3", "12:30", "null")
    assert read('inner:\n\twhy: "a\tb"').inner.why == "a\tb"


@pytest.mark.parametrize(
    ("text", "seconds"), [("90", 90), ("1h30m", 5400), ("2 Hours", 7200), ("250ms", 0.25), ("1 day 30 secs", 86430)]
)
def test_durations(read, text, seconds):
    assert read(f"wait: {text}").wait == seconds


def test_a_path_is_relative_to_its_file(read, tmp_path):
    assert read("file: data/a.csv").file == tmp_path / "data" / "a.csv"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("#" * (MAX_BYTES + 1), "may have 1 MiB"),
        ("names: " + "[" * 40 + "]" * 40, "32 levels"),
        ("names: " + "[" * 600 + "]" * 600, "32 deep"),
        ("names: &a [*a]", "32 levels"),
        ("a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(9)), "200000 values"),
    ],
    ids=["size", "depth", "recursion", "cycle", "aliases"],
)
def test_a_file_past_the_limits_is_refused(read, content, message):
    with pytest.raises(BadConfig, match=message):
        read(content)
