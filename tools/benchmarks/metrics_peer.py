"""The torchmetrics side of the metrics benchmark, with the data of metrics_benchmark.cc."""

import argparse
import json
import resource
import statistics
import time

import torch
import torchmetrics


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def accuracy(updates: int) -> dict[str, float]:
    batches = 64
    scores = torch.randn(batches, 256, 10).unbind()
    classes = torch.randint(10, (batches, 256)).unbind()
    metric = torchmetrics.Accuracy(task="multiclass", num_classes=10)
    rounds = []
    for _ in range(7):
        start = time.perf_counter()
        for i in range(updates):
            metric.update(scores[i % batches], classes[i % batches])
        rounds.append((time.perf_counter() - start) / updates)
    return {"seconds": statistics.median(rounds), "value": metric.compute().item()}


def auroc(samples: int) -> dict[str, float]:
    batch = 10_000

    def run(count: int) -> float:
        metric = torchmetrics.AUROC(task="binary")
        for done in range(0, count, batch):
            scores = torch.rand(min(batch, count - done))
            metric.update(scores, (torch.rand_like(scores) < scores).long())
        return metric.compute().item()

    run(batch)
    before = peak_bytes()
    start = time.perf_counter()
    value = run(samples)
    return {"seconds": time.perf_counter() - start, "bytes": peak_bytes() - before, "value": value}


def main() -> None:
    measurements = {"accuracy": accuracy, "auroc": auroc}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=measurements)
    parser.add_argument("count", type=int)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print(json.dumps(measurements[arguments.name](arguments.count)))


if __name__ == "__main__":
    main()
