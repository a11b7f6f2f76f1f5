from fedrobust.defences.audit.blame import attribute


def blamed(*rounds):
    """Each update is its own strength, and the fault grows from 0 to 18."""
    named = (dict(zip("abcde", own, strict=True)) for own in rounds)
    return attribute(float, enumerate(named, 1), 0, 18)


def test_a_member_that_only_inherited_a_fault_is_not_blamed():
    assert blamed([0, 1, 20, 0, 1], [11, 12, 7, 10, 24], [10, 9, 4, 12, 22]) == (["c"], [1])


def test_an_attacker_that_wakes_late_is_blamed_for_those_rounds():
    assert blamed([0] * 5, [0] * 5, [15, 0, 0, 0, 12], [20, 4, 5, 4, 19]) == (["a", "e"], [3, 4])


def test_late_rounds_count_if_the_early_ones_name_nobody():
    assert blamed([1] * 5, [5] * 5, [30, 14, 15, 15, 16]) == (["a"], [3])
