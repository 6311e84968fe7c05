"""The loop of turns. In a turn, every side runs the same operation once, in random order."""

import random
from collections.abc import Iterable, Sequence
from contextlib import ExitStack

from pagelab.lab.load.client import Client
from pagelab.lab.load.side import Side
from pagelab.lab.meters.meter import Meter
from pagelab.lab.rounds.server_group import failures_of
from pagelab.lab.runs.samples import Round, Sample


def take_turns(
    sides: list[Side], meters: Sequence[Meter], rng: random.Random, warm_up_turns: int, turns: Iterable[int]
) -> Round:
    """Warm up without the meters, then take one measured turn for each item of `turns`."""

    def take_turn(active_meters: Sequence[Meter]) -> list[Sample]:
        seed, samples = rng.getrandbits(31), {}
        for side in rng.sample(sides, len(sides)):
            with failures_of(side):
                samples[side] = _measure(side.client, seed, active_meters)
        return [samples[side] for side in sides]

    with ExitStack() as stack:
        for meter in meters:
            stack.enter_context(meter.attached([side.client for side in sides]))
        for _ in range(warm_up_turns):
            take_turn(())
        by_turn = [take_turn(meters) for _ in turns]
    return [list(samples) for samples in zip(*by_turn, strict=True)]


def _measure(client: Client, seed: int, meters: Sequence[Meter]) -> Sample:
    readings, last_first = {}, meters[::-1]
    client.prepare()
    for meter in meters:
        meter.start(client)
    operation = client.run(seed)
    for meter in last_first:
        readings[meter.name] = meter.read(client, operation)
    client.clean_up()
    return Sample(readings, operation.work, operation.latencies)
