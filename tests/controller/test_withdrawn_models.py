"""A model that a release withdrew returns only with authority that was given afterwards."""

from dataclasses import replace

import pytest
from release_site import affine

from interlock.controller.release import Refused


@pytest.mark.parametrize(("granted", "returns"), [(3, False), (7, False), (8, True)])
def test_a_release_from_an_older_copy_of_the_state_is_refused(site, granted, returns):
    """The test site's releases stand at record 7 of the ledger."""
    sound, withdrawn = affine("a", 12), affine("b", 14)
    site.publish(replace(sound, evidence={"granted": 1}), withdrawn=("b",))
    site.pull()
    assert site.pull().model.id == "a"
    site.publish(replace(withdrawn, evidence={"granted": granted}))
    if returns:
        assert site.pull().model.id == "b"
    else:
        with pytest.raises(Refused, match="withdrew"):
            site.pull()
