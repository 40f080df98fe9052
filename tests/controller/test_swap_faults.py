"""The controller's swap on a disk that loses power, fills up or fails, at every write, sync and rename."""

import contextlib
import errno
import itertools

import faulty_disk
import pytest
from faulty_disk import Disk, lay, needs_x86
from release_site import Site, affine, heater
from sites import until

from interlock.controller import Controller
from interlock.controller.installed import Shelf
from interlock.controller.sidecar import pull

pytestmark = needs_x86

A, B, C = affine("a", 12), affine("b", 14), affine("c", 16)
FAULTS = [pytest.param(errno.ENOSPC, id="ENOSPC"), pytest.param(errno.EIO, id="EIO")]


@pytest.fixture
def site(memory_path):
    """A machine that ran A and now runs B."""
    made = Site(memory_path)
    for model in (A, B):
        made.publish(model)
        made.pull()
    yield made
    made.server.stop()


def holds(site, image):
    """The model and the limit that a controller would start with."""
    lay(image, site.machine)
    installed = (shelf := Shelf(site.machine)).read()
    assert shelf.intact(installed.model)
    return installed.model.id, installed.release.signature.outputs[0].limits[1]


def pulling(site):
    def work():
        puller = site.puller()
        faulty_disk.begin()
        with contextlib.suppress(OSError):
            puller.pull()

    return work


def test_a_power_cut_at_any_call_leaves_the_old_state_or_the_new(site, record_property):
    site.publish(C, signature=heater(limit=30))
    disk, images, seen = Disk(site.machine), set(), set()
    disk.run(pulling(site), at_each_call=lambda: images.update(disk.after_power_cuts()))
    assert {holds(site, image) for image in disk.after_power_cuts()} == {("c", 30)}
    for image in images:
        seen.add(holds(site, image))
        assert site.pull().model == C
    assert seen == {("b", 40), ("c", 30)}
    record_property("cases", len(images))


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_at_any_call_leaves_one_whole_model_and_the_next_pull_gets_through(site, fault, record_property):
    site.publish(C, signature=heater(limit=30))
    before, seen = Disk(site.machine).as_it_is(), set()
    for nth in itertools.count():
        lay(before, site.machine)
        if not (disk := Disk(site.machine)).run(pulling(site), nth, fault):
            break
        for image in {disk.as_it_is(), *disk.after_power_cuts()}:
            seen.add(holds(site, image))
            assert site.pull().model == C
    assert {("b", 40), ("c", 30)} <= seen <= {("b", 40), ("b", 30), ("c", 30)}
    record_property("cases", nth)


def test_a_disk_that_takes_nothing_keeps_out_neither_limits_nor_a_rollback(site):
    def work():
        with Controller.from_config(site.config, lambda x: 0) as controller:
            faulty_disk.begin()
            site.publish(C, signature=heater(limit=16))
            until(lambda: controller.step([3, 10]).reason == "outside_limits")
            assert controller.step([1, 10]).model == "b"
            assert "is not on the disk: No space left" in controller.status()["error"]
            site.publish(A, signature=heater(limit=16), withdrawn=("b", "c"))
            until(lambda: controller.step([3, 10]).command == 15)
            assert controller.step([5, 10]).reason == "outside_limits"
            assert pull(site.config, once=True) == 2
            assert not Shelf(site.machine).content(B.files[0])  # so B does not return with a restart
            faulty_disk.mend()
            until(lambda: not controller.status()["error"])

    disk = Disk(site.machine)
    assert disk.run(work, 0, errno.ENOSPC)
    assert len(list((site.machine / "installed").iterdir())) == 2
    assert holds(site, disk.after_power_cuts()[0]) == ("a", 16)
