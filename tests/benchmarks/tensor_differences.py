"""Whether a tensor would be smaller as its difference from the last checkpoint's.

    python -m tests.benchmarks.tensor_differences [--steps 100] [--full]

It fine-tunes distilgpt2 on Python's manual, and saves the trained weights and Adam's state with the
checkpoint engine, both as they are and as their XOR with those of `--steps` earlier.
"""

import argparse
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from colab_persist_ext.checkpoints import FolderStore, Repository, Workspace
from tests.benchmarks.checkpoints import table
from tests.support.hub import cached

LENGTH = 32


def stored_size(tensor):
    with tempfile.TemporaryDirectory() as scratch:
        root, store = Path(scratch, "files"), Path(scratch, "store")
        root.mkdir()
        tensor.numpy().tofile(root / "tensor")
        Workspace(Repository(FolderStore(store), "bench"), root, None, Path(scratch, "c")).save(
            "final"
        )
        return sum(file.stat().st_size for file in store.rglob("*") if file.is_file())


def checkpoints(steps, full):
    torch.manual_seed(0)
    folder = cached("distilbert/distilgpt2")
    tokens = torch.tensor(
        AutoTokenizer.from_pretrained(folder)(" ".join(" ".join(topics.values()).split())).input_ids
    )
    model = AutoModelForCausalLM.from_pretrained(folder).train()
    if not full:
        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=8, fan_in_fan_out=True))
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=5e-5 if full else 2e-4, fused=True)
    for _ in range(2):
        for start in torch.randint(len(tokens) - LENGTH, (steps,)):
            batch = tokens[None, start : start + LENGTH]
            model(input_ids=batch, labels=batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        kinds = {"weights": weights}
        kinds |= {
            kind: [optimizer.state[w][kind] for w in weights] for kind in ("exp_avg", "exp_avg_sq")
        }
        yield {
            k: torch.cat([t.detach().flatten() for t in ts]).view(torch.int32)
            for k, ts in kinds.items()
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=100, help="between the two checkpoints")
    parser.add_argument("--full", action="store_true", help="train all weights, not an adapter")
    options = parser.parse_args()
    old, new = checkpoints(options.steps, options.full)
    sizes = {kind: (stored_size(new[kind]), stored_size(new[kind] ^ old[kind])) for kind in new}
    sizes["all, each at its best"] = (
        sum(pair[0] for pair in sizes.values()),
        sum(map(min, sizes.values())),
    )
    rows = (
        (kind, f"{whole:,}", f"{1 - difference / whole:.1%}")
        for kind, (whole, difference) in sizes.items()
    )
    table(("Tensors", "Bytes stored", "A difference saves"), rows)


if __name__ == "__main__":
    main()
