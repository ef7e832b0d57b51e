"""How do the guard's costs grow with the number of layers, and with the size of a snapshot?

A step that samples is timed apart from one between turns. Only a run's first 32 steps all sample.
"""

import argparse
import contextlib
import io
import statistics
import tempfile
import timeit
import tracemalloc

import torch
from faults import KERNELS, in_child

import fp8guard
from fp8guard.training.state.corruption import Bounds
from fp8guard.training.state.training_state import MODEL

# isort: split
import transformer_engine.pytorch as te
from transformer_engine.common.recipe import DelayedScaling


@contextlib.contextmanager
def attached(model, optimizer, **options):
    with (
        tempfile.TemporaryDirectory() as scratch,
        contextlib.redirect_stderr(io.StringIO()),
        fp8guard.attach(model, optimizer, run_dir=scratch, **options) as guard,
    ):
        yield guard


def timed(function, *args):
    """Without garbage collection. The passes make a full one due, and chance decides where that falls."""
    return timeit.timeit(lambda: function(*args), number=1)


def read_each_amax(layers):
    for layer in layers:
        forward, backward = (layer.fp8_meta[key].amax_history for key in ("scaling_fwd", "scaling_bwd"))
        forward[-1, 0].item(), forward[-1, 1].item(), backward[-1, 0].item()


def many_layers(count, steps, sample_every=1):
    """Median seconds of each way to end a real step, and the bytes that the guard holds."""
    layers = torch.nn.ModuleList(te.Linear(16, 16, bias=False) for _ in range(count))
    optimizer, recipe = torch.optim.SGD(layers.parameters(), lr=0), DelayedScaling(amax_history_len=4)

    def passes():
        optimizer.zero_grad()
        x = torch.randn(8, 16)
        with te.autocast(recipe=recipe):
            loss = torch.stack([layer(x) for layer in layers]).square().mean()
        loss.backward()
        return loss.detach()

    def own_norm():
        """Whoever allocates first after the passes pays for glibc's sorting of all that they have freed."""
        return torch.nn.utils.get_total_norm([layer.weight.grad for layer in layers])

    def halves(loss, norm):
        assert not guard.finish(guard.decide(loss, norm)).actions

    passes()
    tracemalloc.start()
    with attached(layers, optimizer, snapshot_every=0, sample_every=sample_every) as guard:
        held = tracemalloc.get_traced_memory()[0]
        for _ in range(2):
            tracemalloc.stop()
            loss = passes()
            tracemalloc.start()
            halves(loss, 1.0)
            held += tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        times = {"norm given": [], "norm computed": [], "item": []}
        for step in range(steps):
            way, loss = "norm computed" if step % 3 == 2 else "norm given", passes()
            times[way].append(timed(halves, loss, own_norm() if way == "norm given" else None))
            times["item"].append(timed(read_each_amax, layers))
    return {name: statistics.median(values) for name, values in times.items()}, held


def snapshots(repeats=7):
    model = torch.nn.Sequential(*(te.Linear(1024, 1024, bias=False) for _ in range(48)))
    optimizer = torch.optim.AdamW(model.parameters())
    with te.autocast(recipe=DelayedScaling()):
        model(torch.randn(16, 1024)).sum().backward()
    optimizer.step()
    size = 3 * sum(parameter.numel() for parameter in model.parameters())
    source, target = torch.ones(size).numpy(), torch.ones(size).numpy()

    def memcpy():
        target[:] = source

    def memcpy_by_tensor():
        for start in range(0, size, 2**20):
            target[start : start + 2**20] = source[start : start + 2**20]

    moments = [each for state in optimizer.state.values() for each in state.values()]
    state = {f"{MODEL}{index}": tensor for index, tensor in enumerate([*model.parameters(), *moments])}
    with attached(model, optimizer) as guard:
        calls = {"memcpy": memcpy, "memcpy by tensor": memcpy_by_tensor}
        calls |= {"snapshot": guard.snapshot, "restore": guard.rollback}
        calls["check"] = lambda: Bounds(state)  # what an automatic snapshot adds
        rounds = [{name: timed(call) for name, call in calls.items()} for _ in range(repeats + 1)]
    return size // 3, {name: sum(each[name] for each in rounds[1:]) / repeats for name in calls}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", nargs="+", type=int, default=[1000, 10_000])
    parser.add_argument("--steps", type=int, default=15)
    args = parser.parse_args()
    print(f"decide + finish after real passes that sample, on the {KERNELS}\n")
    results = {count: in_child(many_layers, count, args.steps) for count in args.layers}
    first, first_held = results[args.layers[0]]
    for count, (times, held) in results.items():
        print(f"{count} layers: reading each amax with .item() takes {1e3 * times['item']:.2f} ms")
        for way in ("norm given", "norm computed"):
            ratios = (
                f"{times[way] / times['item']:.2f} of that, {times[way] / first[way]:.1f}x the first size"
            )
            print(f"  gradient {way:<14}{1e3 * times[way]:8.2f} ms, {ratios}")
        print(f"  memory held by the guard {held / 1e6:6.1f} MB, {held / first_held:.1f}x the first size")
    times, _ = in_child(many_layers, args.layers[0], args.steps, 10**6)
    between = f"{1e3 * times['norm given']:.2f} ms, {times['norm given'] / times['item']:.2f} of the reads"
    print(f"{args.layers[0]} layers between turns, gradient norm given: {between}")
    parameters, times = in_child(snapshots)
    print(f"\n{parameters / 1e6:.0f}M parameters with AdamW")
    for name, seconds in times.items():
        print(f"  {name:<17}{1e3 * seconds:7.1f} ms, {seconds / times['memcpy']:.2f}x memcpy")


if __name__ == "__main__":
    main()
