import random

from perwatt.pace.rule import Stream, rest_s
from perwatt.pace.stretch import cadence


def test_a_stretch_starts_its_steps_when_the_rule_would_one_by_one():
    long_stretches = 0
    for seed in range(500):
        rng = random.Random(seed)
        step_s = rng.uniform(0.004, 0.03)
        streams = [
            Stream(rng.choice([0.01, 0.025, 0.025, 0.04, 0.1]), rng.uniform(-0.2, 0)) for _ in range(rng.randint(1, 5))
        ]
        now_s = 0.0
        for _ in range(4):
            start_s = now_s + rest_s(now_s, (stream.due_s for stream in streams), step_s)
            every_s, steps = cadence(start_s, streams, step_s)
            long_stretches += steps > 10
            for step in range(int(min(steps, 40))):
                now_s += rest_s(now_s, (stream.due_s for stream in streams), step_s)
                assert abs(now_s - (start_s + step * every_s)) < 1e-7, f"seed {seed}"
                now_s += step_s
                for stream in streams:
                    stream.advance(stream.made + 1, now_s)
    assert long_stretches > 1000
