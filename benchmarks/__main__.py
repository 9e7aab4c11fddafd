"""Measure yiemagent beside bare loops and six other libraries, then part by part. Linux only."""

import argparse

from .compare import compare
from .parts import PARTS
from .venvs import OURS, PEERS

EVERYTHING = [*OURS, "floor_httpclient", "floor_requests", *PEERS, "parts"]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=EVERYTHING, help=f"any of: {' '.join(EVERYTHING)}")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if unknown := set(args.names) - set(EVERYTHING):
        parser.error(f"no such contender: {', '.join(unknown)}")
    if contenders := [name for name in args.names if name != "parts"]:
        compare(contenders, args.rounds)
    if "parts" in args.names:
        print("\n| Figure | Value |\n|---|---|")
        for part in PARTS:
            for label, value in part():
                print(f"| {label} | {value} |", flush=True)
