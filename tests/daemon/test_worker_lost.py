import pytest

from interlock.artifacts.errors import BadEnvironment
from interlock.daemon.workers import DEATHS_BEFORE_BLAME, WorkerLost


def test_a_death_before_the_model_was_read_is_never_its_fault():
    with pytest.raises(BadEnvironment, match="before it had read the model"):
        WorkerLost("", "died of SIGKILL", timed_out=True).verdict(DEATHS_BEFORE_BLAME)


def test_a_model_is_blamed_for_repeated_deaths_or_for_one_hang():
    with pytest.raises(WorkerLost):
        WorkerLost("shadow", "died of SIGKILL").verdict(DEATHS_BEFORE_BLAME - 1)
    died = WorkerLost("shadow", "died of SIGKILL").verdict(DEATHS_BEFORE_BLAME)
    hung = WorkerLost("shadow: 3 of 4", "made no progress", timed_out=True).verdict(1)
    for result in (died, hung):
        assert (result.name, result.status, result.checks[0].code) == ("shadow", "fail", "shadow.worker_lost")
