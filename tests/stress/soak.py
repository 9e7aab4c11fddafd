"""`make soak`: rounds of random operations, with memory, threads and sockets watched for growth."""

import argparse
import gc
import logging
import threading
from collections import Counter
from contextlib import closing

import psutil

from tests.stress.rounds import Model, Round

ROUND = 200
REPORTS = 10


def resources():
    gc.collect()
    process = psutil.Process()
    return {
        "MB": round(process.memory_info().rss / 1e6),
        "threads": threading.active_count(),
        "files": process.num_fds(),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--operations", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0, help="of the first round")
    args = parser.parse_args()
    logging.disable()
    rounds, outcomes, readings = max(args.operations // ROUND // REPORTS, 1), Counter(), []
    for report in range(REPORTS):
        with closing(Model()) as model:
            for seed in range(args.seed + report * rounds, args.seed + (report + 1) * rounds):
                try:
                    outcomes += Round(seed, model).play(ROUND)
                except BaseException as failure:
                    failure.add_note(f"in the round with seed {seed}")
                    raise
        del model
        readings.append(resources())
        print(f"{outcomes.total():>7} operations: {readings[-1]}", flush=True)
    print(dict(outcomes.most_common()))
    warm, last = readings[2], readings[-1]
    assert last["MB"] <= warm["MB"] * 1.1 and last["threads"] <= warm["threads"] and last["files"] <= warm["files"]


if __name__ == "__main__":
    main()
