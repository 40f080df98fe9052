import os

from sites import model, until


def says(path, word):
    return until(lambda: path.is_file() and word in (text := path.read_text()) and text, what=f"{word} in {path}")


def test_the_verdict_follows_its_candidate_and_tells_what_to_mend(site):
    site.start()
    verdict = site.inbox / "run.onnx.verdict.txt"
    site.drop("run.onnx", model(bias=2))
    text = says(verdict, "QUARANTINE")
    assert "accuracy.rmse" in text and site.reaches("run.onnx", "QUARANTINE")["id"] in text
    site.drop("run.onnx", model())
    assert "accuracy.rmse" not in says(verdict, "SHADOW")
    site.call("/reject", candidate=site.reaches("run.onnx", "SHADOW")["id"], reason="not this week")
    says(verdict, "not this week")
    site.drop("again.onnx", model(bias=2))
    says(site.inbox / "again.onnx.verdict.txt", "accuracy.rmse")
    (site.inbox / "again.onnx").unlink()
    until(lambda: not (site.inbox / "again.onnx.verdict.txt").exists())
    site.stop()
    verdict.write_text("PROMOTED\n")
    site.start()
    says(verdict, "not this week")
    assert sorted(each.name for each in site.inbox.iterdir()) == ["run.onnx", "run.onnx.verdict.txt"]


def test_nothing_is_written_through_a_link_and_odd_entries_stop_nothing(site):
    (outside := site.folder / "outside").mkdir()
    (precious := outside / "precious").write_text("kept")
    (site.inbox / "soft.verdict.txt").symlink_to(precious)
    (site.inbox / "hard.verdict.txt").hardlink_to(precious)
    os.mkfifo(site.inbox / "pipe.verdict.txt")
    (site.inbox / "folder.verdict.txt").mkdir()
    (site.inbox.parent / "linked-slot").symlink_to(outside)
    latin = os.fsdecode(b"caf\xe9")
    for name in ("folder", "x" * 255, "soft", "hard", "pipe", latin):
        (site.inbox / name).symlink_to(precious)
    site.start()
    for name in ("soft", "hard", "pipe", latin, "../linked-slot"):
        says(site.inbox / f"{name}.verdict.txt", "QUARANTINE")
    assert [(each.name, each.read_text()) for each in outside.iterdir()] == [("precious", "kept")]
    assert not list(site.inbox.glob(".partial*"))
    assert site.alerts() == {}


def test_an_author_is_not_told_what_a_broken_holdout_holds(site):
    (site.folder / "holdout.csv").write_text("density,flow,power\n" + "7.654321,secret-cell,3\n" * 500)
    site.start()
    site.drop("run.onnx", model())
    assert "holdout" in until(lambda: site.alerts().get("blocked"))
    text = says(site.inbox / "run.onnx.verdict.txt", "no fault of its own")
    assert not [word for word in ("secret-cell", "7.654", "holdout") if word in text]
