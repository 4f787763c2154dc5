"""When the clocks are warmed, on a made-up clock."""

import pytest

from anygemm.bench.clocks import Clocks


class Bench:
    def __init__(self, on_gpu):
        self.now, self.calls = 0.0, []
        self.clocks = Clocks(on_gpu, lambda: self.now)

    def timer(self, name):
        def run():
            self.calls.append(name)
            self.now += 0.002
            return len(self.calls)

        return run

    def busy_for(self):
        start = self.now
        self.clocks.samples([self.timer("a")])
        return self.now - start


@pytest.mark.parametrize(("pause", "warmed"), [(0.01, False), (0.5, True)])
def test_a_gpu_is_warmed_at_first_and_after_a_pause(pause, warmed):
    bench = Bench(on_gpu=True)
    assert bench.busy_for() > 0.5
    bench.now += pause
    assert (bench.busy_for() > 0.5) == warmed


def test_timers_take_turns_and_the_first_run_does_not_count():
    bench = Bench(on_gpu=False)
    assert bench.clocks.samples([bench.timer("a"), bench.timer("b")]) == [[3, 5, 7], [4, 6, 8]]


def test_the_number_of_rounds_can_be_chosen():
    assert Clocks(on_gpu=False, rounds=2).samples([iter(range(9)).__next__]) == [[1, 2]]
