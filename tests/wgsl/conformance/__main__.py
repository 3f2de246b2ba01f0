import argparse
import sys

import taskgraph as tg
from tests.wgsl.conformance.runner import describe, is_bad, run, summarise
from tests.wgsl.conformance.topics import all_cases

parser = argparse.ArgumentParser("python -m tests.wgsl.conformance", description="Check WGSL's semantics.")
parser.add_argument("adapter", nargs="?", help="as for tg.Scheduler; by default each adapter in turn")
parser.add_argument("-k", metavar="PATTERN", default="", help="only cases whose topic or name matches")
options = parser.parse_args()

adapters = {options.adapter: options.adapter} if options.adapter else {str(d): d.index for d in tg.devices()}
failed = not adapters
for name, adapter in adapters.items():
    outcomes = []
    for outcome in run(all_cases(options.k), adapter):
        outcomes.append(outcome)
        if is_bad(outcome):
            failed = True
            print(describe(outcome), flush=True)
    print(f"{name}: {summarise(outcomes)}", flush=True)
sys.exit(failed)
