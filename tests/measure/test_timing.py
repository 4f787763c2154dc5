"""When the clocks are warmed, on a made-up clock."""

import pytest

from anygemm.measure.timing import Clock, Stopwatch


class Bench(Clock):
    def __init__(self, on_gpu):
        self.elapsed, self.calls = 0.0, []
        self.watch = Stopwatch(on_gpu, clock=self)

    def now(self):
        return self.elapsed

    def timer(self, name):
        def run():
            self.calls.append(name)
            self.elapsed += 0.002
            return len(self.calls)

        return run

    def busy_for(self, once):
        start, timer = self.elapsed, self.timer("a")
        self.watch.sample(timer) if once else self.watch.samples([timer])
        return self.elapsed - start


@pytest.mark.parametrize("once", [False, True])
def test_a_gpu_is_warmed_at_first_and_after_a_pause(once):
    bench = Bench(on_gpu=True)
    for pause, warmed in ((0, True), (0.01, False), (0.5, True), (0, False)):
        bench.elapsed += pause
        assert (bench.busy_for(once) > 0.5) == warmed


def test_timers_take_turns_and_the_first_run_does_not_count():
    bench = Bench(on_gpu=False)
    assert bench.watch.samples([bench.timer("a"), bench.timer("b")]) == [[3, 5, 7], [4, 6, 8]]


def test_the_number_of_rounds_can_be_chosen():
    assert Stopwatch(on_gpu=False, rounds=2).samples([iter(range(9)).__next__]) == [[1, 2]]
