from tests.faults import soak


def test_overload_bad_calls_and_kills_never_give_a_wrong_answer(tmp_path):
    """Too short to tell growth from warming up; `python -m tests.faults.soak` checks memory too."""
    soak.check_load(soak.Soak("cpu", tmp_path / "log").run(seconds=4))
