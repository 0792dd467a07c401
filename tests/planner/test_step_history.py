import pytest

from fullres.planner.step_history import StepHistory
from fullres.sizes import GIB


def run_step(history, size, capacity=10**9, per_op=2):
    """Make ten activations beside 100 bytes of weights, and return the peaks that were expected."""
    expected = [history.add_forward(size, 100 + layer * size) for layer in range(10)]
    rises = [history.add_backward(100 + n * size, size, per_op * size) for n in (9, 11, 5, 6, 1)]
    history.end_step(capacity)
    return expected, rises


@pytest.mark.parametrize("size", [500_000, 1_000_000, 3_000_000])
def test_a_step_at_a_new_size_is_foreseen_from_its_first_op(size):
    history = StepHistory()
    assert run_step(history, 1_000_000) == ([None] * 10, [None] * 5)
    expected, rises = run_step(history, size)
    assert expected == pytest.approx([100 + 11 * size] * 10, rel=1e-4)
    assert rises == pytest.approx([2 * size, 0, size, 0, 0], rel=1e-4)


@pytest.mark.parametrize(("per_op", "is_whole"), [(2, True), (3, False)])
def test_large_tensors_stay_whole_only_if_no_op_needs_tiles(per_op, is_whole):
    history = StepHistory()
    run_step(history, GIB, 3 * GIB, per_op)
    assert (history.largest_untiled(3 * GIB) >= GIB) == is_whole


@pytest.mark.parametrize(("per_op", "is_whole"), [(2, True), (5, False)])
def test_only_a_step_in_tiles_takes_more_of_them_when_asked(per_op, is_whole):
    history = StepHistory()
    run_step(history, GIB, 5 * GIB, per_op)
    history.tiles_more = True
    assert (history.largest_untiled(5 * GIB) >= 3 * GIB // 4) == is_whole
    history.tiles_more = False
    assert history.largest_untiled(5 * GIB) >= 3 * GIB // 4


def test_a_larger_input_changes_to_tiles_at_its_first_op():
    history = StepHistory()
    run_step(history, GIB, 3 * GIB)
    history.add_forward(GIB * 5 // 4, 100)
    assert history.largest_untiled(3 * GIB) < GIB
