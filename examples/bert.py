"""A BERT-base training step, with random weights. It needs `transformers`.

python examples/bert.py record bert.json    notes its problems; with no GPU, on meta tensors
python examples/bert.py compare             times it patched and unpatched, in turns
"""

import copy
import statistics
import sys
import time

import torch
from transformers import BertConfig, BertForSequenceClassification

import tunekit

BATCH, TOKENS, STEPS = 128, 256, 20

torch.manual_seed(0)
with torch.device("cuda" if torch.cuda.is_available() else "meta"):
    config = BertConfig(hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    model = BertForSequenceClassification(config).to(torch.bfloat16).train()
    batch = {
        "input_ids": torch.randint(config.vocab_size, (BATCH, TOKENS)),
        "labels": torch.randint(2, (BATCH,)),
    }


def record(path: str) -> None:
    with tunekit.record(path):
        model(**batch).loss.backward()


def compare() -> None:
    models = {"torch": model, "patched": tunekit.patch(copy.deepcopy(model))}
    optimizers = {k: torch.optim.AdamW(m.parameters(), 2e-5, fused=True) for k, m in models.items()}
    times_ms: dict[str, list[float]] = {name: [] for name in models}
    losses = {}
    for _ in range(STEPS):
        for name, each in models.items():
            torch.cuda.synchronize()
            started = time.perf_counter()
            loss = each(**batch).loss
            loss.backward()
            optimizers[name].step()
            optimizers[name].zero_grad()
            losses[name] = loss.item()
            times_ms[name].append((time.perf_counter() - started) * 1e3)
    for name, times in times_ms.items():
        print(f"{name}: {statistics.median(times):.2f} ms a step, last loss {losses[name]:.4f}")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["record", path]:
            record(path)
        case ["compare"] if torch.cuda.is_available():
            compare()
        case _:
            sys.exit(f"{__doc__}\nComparing needs a GPU.")
