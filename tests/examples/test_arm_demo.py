import pytest

from interlock.examples.arm import run


@pytest.mark.slow
def test_the_arm_is_certified_in_one_look_and_a_second_is_refused(tmp_path, capsys):
    assert run(tmp_path) == 0
    shown = capsys.readouterr().out
    assert shown.count("the median: it bears the verdict") == 1
    assert "ok the reference controller solves 24 of 24" in shown
    assert "looks are spent" in shown
    assert "of 12,288 steps" in shown
    assert (tmp_path / "daemon.log").read_text().count("a look at") == 1
