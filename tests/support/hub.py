"""A stand-in for the Hugging Face Hub on loopback, with one model that is fetched once."""

import contextlib
import hashlib
import json
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import filelock

from tests.support.environments import CACHE, install

FILES = (
    *("config.json", "generation_config.json", "model.safetensors"),
    *("merges.txt", "tokenizer.json", "tokenizer_config.json", "vocab.json"),
)
COMMIT = "1" * 40
_DOWNLOAD = """
import sys, huggingface_hub
model, folder, *names = sys.argv[1:]
for name in names:
    huggingface_hub.hf_hub_download(model, name, local_dir=folder)
"""
_SHRINK = """
import sys, torch, transformers as t
real, folder = sys.argv[1:]
size = dict(hidden_size=128, intermediate_size=512, num_hidden_layers=2, head_dim=32)
config = t.AutoConfig.from_pretrained(real, num_attention_heads=4, num_key_value_heads=2, **size)
torch.manual_seed(0)
t.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
t.AutoTokenizer.from_pretrained(real).save_pretrained(folder)
"""


def cached(model):
    """The folder that holds the model's files."""
    folder = CACHE / f"model-{model.replace('/', '-')}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{folder}.lock"):
        if not all((folder / name).exists() for name in FILES):
            install(sys.executable, "-c", _DOWNLOAD, model, folder, *FILES)
    return folder


def small_llama():
    """The folder of a model like SmolLM2 in all but its size, with random weights."""
    folder, real = CACHE / "model-small-llama", cached("HuggingFaceTB/SmolLM2-135M")
    with filelock.FileLock(f"{folder}.lock"):
        if not (folder / "tokenizer.json").exists():
            subprocess.run([sys.executable, "-c", _SHRINK, real, folder], check=True)
    return folder


class Hub(ThreadingHTTPServer):
    """`url` is for HF_ENDPOINT. `downloads` names each file that was sent."""

    def __init__(self, model, folder=None):
        self.model, self.folder, self.downloads = model, folder or cached(model), []
        self.files = [name for name in FILES if (self.folder / name).exists()]
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = "http://{}:{}".format(*self.server_address)
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        route, _, name = path.rpartition("/")
        if route.startswith(f"/{hub.model}/resolve/") and name in hub.files:
            self._send_file(name)
        elif path == f"/api/models/{hub.model}":
            siblings = [{"rfilename": name} for name in hub.files]
            self._send_json({"id": hub.model, "sha": COMMIT, "siblings": siblings})
        elif route == f"/api/models/{hub.model}/tree":
            self._send_json([self._entry(name) for name in hub.files])
        else:
            self._begin(404, 0, {"X-Error-Code": "EntryNotFound"})

    do_HEAD = do_GET  # noqa: N815

    def log_message(self, *_):
        pass

    def _entry(self, name):
        size, oid = (self.server.folder / name).stat().st_size, hashlib.sha1(name.encode())
        return {"type": "file", "path": name, "size": size, "oid": oid.hexdigest()}

    def _send_file(self, name):
        entry = self._entry(name)
        self._begin(200, entry["size"], {"ETag": f'"{entry["oid"]}"'})
        if self.command == "GET":
            self.server.downloads.append(name)
            with (
                open(self.server.folder / name, "rb") as file,
                contextlib.suppress(ConnectionError),
            ):
                shutil.copyfileobj(file, self.wfile)

    def _send_json(self, value):
        body = json.dumps(value).encode()
        self._begin(200, len(body), {"Content-Type": "application/json"})
        self.wfile.write(body)

    def _begin(self, status, size, headers):
        self.send_response(status)
        for name, value in {"Content-Length": size, "X-Repo-Commit": COMMIT, **headers}.items():
            self.send_header(name, value)
        self.end_headers()
