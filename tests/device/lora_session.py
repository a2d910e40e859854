"""A LoRA session on the capped device, captured and restored. It prints what each step cost.

    python -m tests.device.lora_session FOLDER WIDTH LAYERS STEP...

The model has Llama's structure, and its frozen weights are in a Hub cache as bfloat16.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests import device

REPOSITORY, REVISION = "large/llama", "2" * 40


def measure(folder, width, layers, *steps):
    """The cost of each step. The steps run in one new process."""
    paths = os.pathsep.join([str(device.build()), os.environ.get("PYTHONPATH", "")])
    environment = {"PYTHONPATH": paths, "HF_HUB_CACHE": f"{folder}/hub", "HF_HUB_OFFLINE": "1"}
    environment["OMP_NUM_THREADS"] = "1"  # Its threads spin, which is slow beside other work.
    command = [sys.executable, "-m", __spec__.name, folder, str(width), str(layers), *steps]
    root = Path(__file__).parents[2]
    return json.loads(subprocess.check_output(command, cwd=root, env=os.environ | environment))


class Session:
    def __init__(self, folder, width, layers):
        self.folder, self.width, self.layers = Path(folder), int(width), int(layers)
        self.user_ns, self.user_ns_hidden, self.snapshot = {}, {}, None

    def build(self):
        import peft
        import torch
        import transformers
        from safetensors.torch import save_file

        width = self.width
        config = transformers.LlamaConfig(
            hidden_size=width,
            intermediate_size=width * 8 // 3,
            num_hidden_layers=self.layers,
            num_attention_heads=width // 128,
        )
        with torch.device("meta"):
            base = transformers.LlamaForCausalLM(config)
        base.model.rotary_emb = type(base.model.rotary_emb)(config)
        files = self.folder / f"hub/models--{REPOSITORY.replace('/', '--')}/snapshots/{REVISION}"
        files.mkdir(parents=True)
        noise = torch.randn(32_000 * width + 1000).mul(0.02).bfloat16()
        for number, (name, weight) in enumerate(list(base.named_parameters())):
            stored = noise[number : number + weight.numel()].view(weight.shape).clone()
            save_file({name: stored}, files / f"{number}.safetensors")
            owner, _, attribute = name.rpartition(".")
            loaded = torch.nn.Parameter(stored.half().to("capped"))
            setattr(base.get_submodule(owner), attribute, loaded)
        model = peft.get_peft_model(base, peft.LoraConfig(r=16, target_modules="all-linear"))
        adapter = [weight for weight in model.parameters() if weight.requires_grad]
        optimizer = torch.optim.AdamW(adapter)
        for weight in adapter:
            moments = {key: torch.ones_like(weight) for key in ("exp_avg", "exp_avg_sq")}
            optimizer.state[weight] = {"step": torch.tensor(1.0), **moments}
        trainer = {"model": model, "optimizer": optimizer}
        self.user_ns.update(base=base, model=model, optimizer=optimizer, trainer=trainer)
        sizes = [weight.nbytes for weight in model.parameters()]
        return {
            "weights": sum(sizes),
            "largest": max(sizes),
            "trained": 3 * sum(w.nbytes for w in adapter),
        }

    def train(self):
        for number, (weight, state) in enumerate(self.user_ns["optimizer"].state.items()):
            for tensor in (weight.data, *state.values()):
                tensor.add_(number + 1)

    def touch_frozen(self):
        """Through `.data`, which no version counter sees, and far from the first bytes."""
        self.user_ns["base"].lm_head.weight.data[-1].neg_()

    def capture(self):
        from colab_persist_ext.vm import values
        from colab_persist_ext.vm.capture_thread import CaptureRunner

        def take(guard):
            options, before = (
                {"guard": guard, "is_brief": True, "trusts_hub": True},
                _bytes_read(),
            )
            taken = values.Snapshot(self.user_ns, self.folder / "saved", values.Limits(), **options)
            cost.update(read=_bytes_read() - before)
            return taken

        cost = {}
        self.snapshot = CaptureRunner().take(take, 600)
        return cost

    def write(self):
        self.snapshot.commit()
        return {"stored": self.snapshot.report.size}

    def save(self):
        from colab_persist_ext.vm import values

        limits = values.Limits(refer_to_hub=False)
        self.snapshot = values.Snapshot(self.user_ns, self.folder / "whole", limits)
        return self.write()

    def restore(self, name="saved"):
        from colab_persist_ext.vm import values

        return {"skipped": values.load_namespace(self, self.folder / name).skipped}

    def restore_whole(self):
        return self.restore("whole")

    def torch_save(self):
        import torch

        states = [self.user_ns[name].state_dict() for name in ("model", "optimizer")]
        torch.save(states, self.folder / "peer")
        (self.folder / "peer").unlink()

    def digest(self):
        import xxhash

        digest = xxhash.xxh3_128()
        for weight in self.user_ns["model"].parameters():
            digest.update(weight.detach().cpu().numpy())
        return {"digest": digest.hexdigest(), "device": weight.device.type}

    def imports(self):
        __import__("peft"), __import__("transformers.models.llama.modeling_llama")


def _bytes_read():
    return int(Path("/proc/thread-self/io").read_text().split()[1])


if __name__ == "__main__":
    import capped

    session, costs = Session(*sys.argv[1:4]), []
    for step in sys.argv[4:]:
        with capped.measured() as cost:
            found = getattr(session, step)()
        costs.append(vars(cost) | (found or {}))
    print(json.dumps(costs))
