"""usage: python -m bench.peers.alone WORKLOAD PEER...

Prints each peer's samples per second on the first GPU, at its best settings, as JSON. A GPU keeps
its speed, so this does without the turns of a comparison and takes a fraction of its time.
"""

import contextlib
import itertools
import json
import statistics
import sys
import tempfile
from pathlib import Path

from .choices import choices_of
from .console import say
from .contender import Failure, Venue
from .peer import Peer
from .workloads import WORKLOADS, Workload

TURNS = 3
SECONDS_A_TURN = 0.5


def best_rates(workload: Workload, names: list[str], venue: Venue) -> dict[str, float]:
    with contextlib.ExitStack() as stack:
        # All start at once, since importing torch takes longer than the timing.
        peers = []
        for name in names:
            choices = choices_of(name, workload, venue)
            for values in itertools.product(*(choice.candidates({}) for choice in choices)):
                settings = {each.key: value for each, value in zip(choices, values, strict=True)}
                peer = Peer(name, workload, settings, venue)
                peers.append((name, stack.enter_context(contextlib.closing(peer))))
        best = dict.fromkeys(names, 0.0)
        for _, peer in peers:
            peer.await_start()
        for name, peer in peers:
            peer.warm_up()
            rate = statistics.median(peer.rate(SECONDS_A_TURN) for _ in range(TURNS))
            say(f"{name} with {peer.settings}: {rate:,.0f} samples/s")
            best[name] = max(best[name], rate)
        return best


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        try:
            on_one_gpu = Venue(speedup_program=Path(), cache=Path(cache), gpus=1)
            print(json.dumps(best_rates(WORKLOADS[sys.argv[1]], sys.argv[2:], on_one_gpu)))
        except Failure as error:
            sys.exit(str(error))
