"""Runs many random programs, and prints the seeds that fail."""

import argparse
import sys
from collections import Counter

from . import program
from .child import Child


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("adapter")
    parser.add_argument("first_seed", type=int)
    parser.add_argument("count", type=int)
    arguments = parser.parse_args()
    child, counts = Child(arguments.adapter), Counter()
    for seed in range(arguments.first_seed, arguments.first_seed + arguments.count):
        outcome, details = child.run(program(seed))
        counts[outcome] += 1
        if outcome != "right":
            print(f"seed {seed}: {outcome}", details, flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()))
    return counts["right"] != arguments.count


if __name__ == "__main__":
    sys.exit(main())
