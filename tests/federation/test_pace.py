from fedrobust.federation.pace import Pace

HOUR = 3600


def pace_of(**seconds):
    pace = Pace(HOUR)
    for name, taken in seconds.items():
        pace.note_answer(name, taken)
    return pace


def test_a_member_gets_twice_its_slowest_time_and_a_new_one_ten_times_the_median():
    pace = pace_of(a=500, b=600, c=700, large=50_000)
    pace.note_answer("large", 10)
    assert [pace.allowance(name) for name in ("a", "large", "new")] == [1000, 100_000, 6000]
    assert pace_of(a=1).allowance("new") == HOUR


def test_stalling_buys_a_bounded_wait_and_silence_none():
    pace = pace_of(a=60, b=60, c=60, stalling=1e9)
    assert pace.allowance("stalling") == 200 * 60
    waits = []
    for _ in range(3):
        pace.note_missed(["stalling"])
        waits.append(pace.allowance("stalling"))
    assert waits == [HOUR, 0, 0]
    pace.note_answer("stalling", 100)
    assert pace.allowance("stalling") == 200
