from fullres.planner import visit_history
from fullres.planner.visit_history import VisitHistory


def after(*passes):
    history = VisitHistory()
    for items, phase in passes:
        for item in items:
            history.add(item, phase)
    return history


def upcoming(history, most=3):
    return "".join(item for item, _ in history.upcoming(most))


def test_nothing_is_expected_in_the_first_cycle():
    assert upcoming(after(("abcdef", 0))) == ""


def test_a_loop_is_foreseen_across_its_end():
    history = after(("abcdef" * 2 + "abcde", 0))
    assert (upcoming(history), history.period) == ("fab", 6)


def test_the_phase_tells_the_backward_pass_from_the_forward_pass():
    step = ("abcdef", 1), ("fedcba", 2)
    assert upcoming(after(*step, ("abc", 1))) == "def"
    assert upcoming(after(*step, step[0], ("fed", 2))) == "cba"


def test_one_stray_visit_does_not_move_the_cursor_and_two_do():
    cycle = "abcdefghijklmnopqrstuvwxyz"
    assert upcoming(after((cycle + "abcp", 0))) == "def"
    assert upcoming(after((cycle + "abcpq", 0))) == "rst"


def test_the_log_is_bounded_and_keeps_its_place(monkeypatch):
    monkeypatch.setattr(visit_history, "_LONGEST", 16)
    history = after(("abcde" * 40 + "a", 0))
    assert upcoming(history) == "bcd"
    assert len(history._log) <= 32
