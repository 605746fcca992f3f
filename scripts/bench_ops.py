"""The ops' host time and peak memory beside torch's, and a patched model's training step.

python scripts/bench_ops.py [host] [memory] [bert] [vit]
"""

import copy
import os
import statistics
import sys
import time

import torch
from torch.nn import functional

import tunekit
from tunekit import ops
from tunekit.runtime import plan

BATCH = 128


def randn(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def host():
    """Tensors so small that the GPU keeps up, so the loop's time is the host's."""
    os.environ["TUNEKIT_STRICT"] = "1"
    x, weight, row = randn(32, 256), randn(256), (256,)
    for name, arguments, pair in [
        ("softmax", (x, -1), (ops.softmax, torch.softmax)),
        ("layer_norm", (x, row, weight, weight), (ops.layer_norm, functional.layer_norm)),
        ("linear", (x, x), (ops.linear, functional.linear)),
    ]:
        samples = {function: [] for function in pair}
        for _ in range(40):
            for function in pair:
                torch.cuda.synchronize()
                started = time.perf_counter()
                for _ in range(250):
                    function(*arguments)
                samples[function].append((time.perf_counter() - started) * 1e6 / 250)
        ours, theirs = map(statistics.median, samples.values())
        print(f"host {name}: {ours:.1f} us, torch {theirs:.1f} us, {ours / theirs:.2f}x")


def memory():
    os.environ["TUNEKIT_STRICT"] = "1"
    x, vector, matrix = (
        t.requires_grad_() for t in (randn(16384, 4096), randn(4096), randn(768, 4096))
    )
    for name, arguments, pair in [
        ("softmax", (x, -1), (ops.softmax, torch.softmax)),
        ("layer_norm", (x, (4096,), vector, vector), (ops.layer_norm, functional.layer_norm)),
        ("linear", (x, matrix), (ops.linear, functional.linear)),
    ]:
        peaks = []
        # Twice, so that cuBLAS's workspace is not charged to torch.
        for function in pair * 2:
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            output = function(*arguments)
            torch.autograd.grad(output, list(filter(torch.is_tensor, arguments)), output)
            del output
            peaks.append((torch.cuda.max_memory_allocated() - before) / 2**20)
        print(f"memory {name}, forward and backward: {peaks[2]:.0f} MiB, torch {peaks[3]:.0f} MiB")


def bert():
    from transformers import BertConfig, BertForSequenceClassification

    config = BertConfig(hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    tokens = torch.randint(config.vocab_size, (BATCH, 256), device="cuda")
    train("BERT-base", lambda: BertForSequenceClassification(config), {"input_ids": tokens})


def vit():
    from transformers import ViTConfig, ViTForImageClassification

    images = randn(BATCH, 3, 224, 224)
    train("ViT-base", lambda: ViTForImageClassification(ViTConfig()), {"pixel_values": images})


def train(name, build, inputs):
    """Twenty interleaved steps of three copies of one model."""
    with torch.device("cuda"):
        original = build().to(torch.bfloat16).train()
        inputs["labels"] = torch.randint(2, (BATCH,))
    models = {"torch": original} | {
        k: tunekit.patch(copy.deepcopy(original)) for k in ("patched", "strict")
    }
    optimizers = {k: torch.optim.AdamW(m.parameters(), 2e-5, fused=True) for k, m in models.items()}
    times, queued, losses, served = ({key: [] for key in models} for _ in range(4))
    for step in range(20):
        for key, model in models.items():
            os.environ["TUNEKIT_STRICT"] = str(int(key == "strict"))
            launched, call = [], plan.Plan.__call__
            if step == 0:
                plan.Plan.__call__ = lambda *a, c=call, log=launched: log.append(1) or c(*a)
            torch.cuda.synchronize()
            started = time.perf_counter()
            loss = model(**inputs).loss
            loss.backward()
            optimizers[key].step()
            optimizers[key].zero_grad()
            # The host's share. A step that is hardly longer than this waits for the host.
            queued[key].append((time.perf_counter() - started) * 1e3)
            losses[key].append(loss.item())
            times[key].append((time.perf_counter() - started) * 1e3)
            plan.Plan.__call__ = call
            served[key].append(len(launched))
    base = statistics.median(times["torch"])
    print(
        f"{name}: torch {base:.1f} ms, loss {losses['torch'][0]:.4f} to {losses['torch'][-1]:.4f}"
    )
    for key in ("patched", "strict"):
        drift = max(abs(a - b) for a, b in zip(losses[key], losses["torch"], strict=True))
        ms, ours, calls = statistics.median(times[key]), served[key][0], served["strict"][0]
        print(f"  {key}: {ms:.1f} ms, {base / ms:.3f}x, served {ours}/{calls}, loss +-{drift:.4f}")
    print("  host, ms:", {key: round(statistics.median(ms), 1) for key, ms in queued.items()})


if __name__ == "__main__":
    print(torch.cuda.get_device_name())
    torch.manual_seed(0)
    parts = {part.__name__: part for part in (host, memory, bert, vit)}
    for word in sys.argv[1:] or parts:
        parts[word]()
