from tests.helpers import fork


def test_killed_runs_end_like_their_twins():
    output = fork("benchmarks/kills.py", "--kills", 4, "--recipes", "template", "puzzle")
    assert "8 kills" in output and "True" in output and "False" not in output
