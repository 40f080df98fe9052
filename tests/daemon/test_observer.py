from dataclasses import replace

import pytest
from live_bench import BINDING, slot, steps
from sites import SLOT, model, write_table

from interlock.artifacts.errors import BadEnvironment
from interlock.controller.prediction import Abstention
from interlock.controller.traffic import BINARY
from interlock.daemon.observer import Observer
from interlock.daemon.state import StateFolder
from interlock.daemon.traffic import FEED, TrafficLog, recording_stream
from interlock.daemon.watch import Watch, Watched


@pytest.fixture
def watch(tmp_path):
    (tmp_path / "store").mkdir()
    onnx = StateFolder(tmp_path).store.put(model())
    policy = slot(data={"train": write_table(tmp_path / "train.csv", 100, seed=1)})
    return Watch("shadow", "a", policy, Watched("new", onnx, BINDING, Abstention()), None, 0, 0, 0)


@pytest.fixture
def log(tmp_path):
    return TrafficLog(tmp_path / "traffic", segment_bytes=1)


def post(log, watch, batch, sender="arm"):
    log.append(SLOT, sender, batch.encode(), BINARY, watch.slot.signature, 0.0)


def test_only_traffic_since_the_seat_counts_and_a_new_key_starts_again(tmp_path, log, watch):
    observer = Observer(tmp_path)
    post(log, watch, steps(100))
    later = replace(watch, key="b", position=log.position(SLOT))
    post(log, watch, steps(30, seed=8))
    samples = [observer.observe(each).evidence["samples"] for each in (watch, replace(watch, now=99), later)]
    assert samples == [130, 130, 30]


def test_work_is_bounded_and_nothing_passes_while_traffic_is_unread(tmp_path, log, watch):
    post(log, watch, steps(20_000))
    observer = Observer(tmp_path, seconds_per_call=0)
    results = [observer.observe(watch) for _ in range(3)]
    assert [(each.status, each.evidence["behind"]) for each in results] == [("blocked", True)] * 2 + [("pass", False)]
    assert results[-1].evidence["counts"]["steps"] == 20_000


def test_a_table_does_not_pass_on_its_first_part(tmp_path, log, watch):
    observer, table = Observer(tmp_path), steps(4000, stream=recording_stream(4000))
    post(log, watch, table.take(slice(2000)), FEED)
    assert observer.observe(watch).status == "blocked"
    post(log, watch, table.take(slice(2000, None)), FEED)
    assert observer.observe(watch).status == "pass"


def test_a_restart_resumes_from_a_pruned_log_and_counts_nothing_twice(tmp_path, log, watch):
    observer = Observer(tmp_path)
    for seed, now in enumerate((0, 0, 100, 101), 10):
        post(log, watch, steps(300, seed=seed))
        before = observer.observe(replace(watch, now=now))
        log.prune(SLOT, before.evidence["keep_from"])
    assert len(list(log.read(SLOT, 0))) == 1
    after = Observer(tmp_path).observe(replace(watch, now=102))
    assert after.evidence["counts"] == before.evidence["counts"]
    assert (after.status, after.evidence["samples"]) == ("pass", 1200)


def test_a_damaged_checkpoint_is_not_read(tmp_path, log, watch):
    post(log, watch, steps(300))
    observer = Observer(tmp_path)
    for now in (0, 100):
        observer.observe(replace(watch, now=now))
    (checkpoint,) = (tmp_path / "sealed" / "observer").iterdir()
    checkpoint.write_bytes(checkpoint.read_bytes()[:-9])
    assert Observer(tmp_path).observe(watch).evidence["samples"] == 300


@pytest.mark.parametrize("fault", ["lost model", "changed model", "lost table"])
def test_a_lost_or_changed_file_is_neither_run_nor_the_models_fault(tmp_path, watch, fault):
    path = tmp_path / "train.csv" if fault == "lost table" else StateFolder(tmp_path).store.path(watch.model.onnx)
    path.unlink()
    if fault == "changed model":
        path.write_bytes(model(bias=5))
    with pytest.raises(BadEnvironment):
        Observer(tmp_path).observe(watch)
