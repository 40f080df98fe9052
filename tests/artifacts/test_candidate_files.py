import io
import shutil
import tarfile
import zipfile

import pytest
from candidate_bench import Bench, linear

from interlock.artifacts.errors import Incomplete
from interlock.artifacts.intake import copy_candidate

MODEL = linear().SerializeToString()


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path, tables=False)


def typed(bench, text):
    folder = bench.candidate({"m.onnx": MODEL, "train.py": ""})
    (folder / "candidate.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder


@pytest.mark.parametrize(
    "text",
    [
        "model: m.onnx\noutputs: [value]\nrecipe: [python, train.py]",
        "\ufeffmodel: ./m.onnx \r\noutputs: Value\r\nrecipe: python train.py\r\n",
        "---\nmodel: .\\m.onnx  # best run\noutputs:\n- VALUE\nrecipe: ['python', \"train.py\"]\n".encode("utf-16"),
    ],
)
def test_a_manifest_as_people_type_it(bench, text):
    manifest = bench.export(typed(bench, text)).candidate.manifest
    assert (manifest.model, manifest.outputs, manifest.recipe) == (("m.onnx",), ("value",), ("python", "train.py"))


@pytest.mark.parametrize(
    ("text", "words", "waits"),
    [
        (
            "model: m.onnx\nrecipie: [python]\n",
            "candidate.yaml:2: recipie = ['python']: unknown key; did you mean",
            False,
        ),
        ("model: ../m.onnx\n", "inside the candidate's folder", False),
        ("model: m.onnx\ntrain: /data/holdout.csv\n", "inside the candidate's folder", False),
        ("model: m.onnx\noutputs: [value, stdev]\n", "'sigma'", False),
        ("model: m.onnx\nrecipe: python 'train.py\n", "quotation", False),
        ("model: m.onnx\nclaims: {uptime: [0.99, 0.9]}\n", "[low, high]", False),
        ("model: M.onnx\n", "letter case", True),
        ("model: m.onnx\nrecipe: [python, fit.py]\n", "fit.py", True),
        ("model: m.onnx\nrecipe: [pyth", "not valid YAML", True),
        ("model: m.onnx\n\0\0\0\0", "candidate.yaml", True),
        ("", "is empty", True),
    ],
)
def test_a_bad_manifest_names_the_cause(bench, text, words, waits):
    refusal = bench.refusal(typed(bench, text))
    assert words in refusal.message
    assert isinstance(refusal, Incomplete) == waits


def test_a_folder_without_a_manifest_waits_unless_it_is_an_mlflow_model(bench):
    (folder := bench.candidate({"model.onnx": MODEL})).joinpath("candidate.yaml").unlink()
    assert isinstance(bench.refusal(folder), Incomplete)
    (folder / "MLmodel").write_text("flavors:\n  onnx:\n    data: model.onnx\n  python_function: {}\n")
    assert bench.export(folder).model.onnx == MODEL
    (folder / "MLmodel").write_text("flavors:\n  sklearn: {pickled_model: model.pkl}\n")
    assert "flavors are sklearn" in bench.refusal(folder).message


@pytest.mark.parametrize("kind", ["zip", "gztar", "tar", "xztar"])
@pytest.mark.parametrize("inside_a_folder", [False, True])
def test_an_archive_is_the_candidate_in_it_once_it_is_whole(bench, kind, inside_a_folder):
    folder = bench.candidate({"m.onnx": MODEL, ".DS_Store": "", "__MACOSX/._m.onnx": ""})
    roots = (folder.parent, folder.name) if inside_a_folder else (folder,)
    path = bench.folder / shutil.make_archive(str(bench.fresh() / "run"), kind, *roots)
    assert bench.export(copy_candidate(path, bench.fresh())).model.onnx == MODEL
    whole = path.read_bytes()
    for arrived in (0, 9, len(whole.rstrip(b"\0")) // 2, len(whole.rstrip(b"\0")) - 6):
        path.write_bytes(whole[:arrived])
        assert isinstance(bench.refusal(path), Incomplete), arrived


def tarred(bench, *members):
    with tarfile.open(path := bench.fresh() / "run.tar.gz", "w:gz") as archive:
        for name, fields in members:
            member = tarfile.TarInfo(name)
            for field, value in fields.items():
                setattr(member, field, value)
            archive.addfile(member, io.BytesIO(bytes(member.size)))
    return path


@pytest.mark.parametrize(
    ("members", "words"),
    [
        ([("../../../out", {})], "leaves its folder"),
        ([("..\\out", {})], "leaves its folder"),
        ([("m.onnx", {"type": tarfile.SYMTYPE, "linkname": "../holdout.csv"})], "a link"),
        ([("m.onnx", {"type": tarfile.LNKTYPE, "linkname": "../holdout.csv"})], "a link"),
        ([("m.onnx", {"type": tarfile.FIFOTYPE})], "special file"),
        ([("m", {}), ("m", {})], "used twice"),
        ([("m", {}), ("m/n", {})], "used twice"),
        ([("d/" * 40 + "m", {})], "deep"),
        ([("m" * (2 << 20), {})], "header"),
        ([(".", {"type": tarfile.DIRTYPE})] * 10_001, "10000 files"),
    ],
)
def test_an_archive_holds_only_plain_files_of_its_own(bench, members, words):
    refusal = bench.refusal(tarred(bench, *members))
    assert (refusal.code, words in refusal.message) == ("export.archive", True)
    assert not list(bench.folder.rglob("out"))


def test_a_zip_is_held_to_the_same_rules_and_to_the_size_that_it_claims(bench):
    for name, fields in [("../out", {}), ("link", {"external_attr": 0o120777 << 16}), ("bomb", {"file_size": 3 << 30})]:
        with zipfile.ZipFile(path := bench.fresh() / "run.zip", "w") as archive:
            archive.writestr(member := zipfile.ZipInfo(name), b"x")
            for field, value in fields.items():
                setattr(member, field, value)
        assert bench.refusal(path).code == "export.archive"
