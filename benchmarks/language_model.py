"""One token of distilgpt2 within 64 MiB."""

from benchmarks.gpt2 import measure
from benchmarks.harness import SOFTWARE, at_most, at_most_on_gpu, ratio, show
from taskgraph.units import format_seconds


def run() -> None:
    times = measure()
    show("weights", "the model's own" if times["real_weights"] else "seeded, of the model's shapes")
    show("a token", format_seconds(times["token"]))
    show("uploading its weights alone, within the same limit", format_seconds(times["uploads_alone"]))
    show("uploading them with no limit", format_seconds(times["uploads_unlimited"]))
    show("its kernels alone", format_seconds(times["kernels_alone"]))
    at_most_on_gpu("a token over its unlimited upload", times["token"] / times["uploads_unlimited"], 1.4)
    floor = max(min(times["uploads_alone"], times["uploads_unlimited"]), times["kernels_alone"])
    over_floor = "a token over the longer of the quicker upload and the kernels", times["token"] / floor
    if SOFTWARE:  # there the kernels may well be the longer
        at_most(*over_floor, 1.3)
    else:
        ratio(*over_floor)
