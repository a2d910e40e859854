"""The main job on real input: a real model, fine-tuned across two runtimes."""

import importlib.util
import re

import pytest

from tests.libraries.test_recipes import TROUBLE
from tests.standin import image
from tests.support.environments import unavailable
from tests.support.hub import Hub
from tests.test_notebooks import execute

LIBRARIES = ("torch", "transformers", "peft", "datasets", "bitsandbytes")
# Most CPUs multiply bfloat16 in a plain loop, so the time goes with the number of tokens.
SHORT_ROWS = {'135M", 6, 16': '135M", 6, 4'}
pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]


@pytest.fixture(scope="module", autouse=True)
def _libraries(tmp_path_factory):
    if not all(map(importlib.util.find_spec, LIBRARIES)):
        unavailable(f"needs {', '.join(LIBRARIES)}")
    with image.borrowing(LIBRARIES, tmp_path_factory.mktemp("borrowed")):
        yield


@pytest.fixture
def hub(site, tmp_path, monkeypatch):
    with Hub("HuggingFaceTB/SmolLM2-135M") as hub:
        variables = {"HF_ENDPOINT": hub.url}
        if site.colab:
            site.colab.vm_environment |= variables | {"STANDIN_FULL_IMPORTS": "1"}
        else:
            for name, value in (variables | {"HF_HUB_CACHE": str(tmp_path / "models")}).items():
                monkeypatch.setenv(name, value)
        yield hub


def test_a_resumed_fine_tune_has_the_losses_and_weights_of_an_unbroken_one(site, hub, tmp_path):
    text, plots = execute("finetune", site, tmp_path, SHORT_ROWS)
    print(text)  # pytest shows this if the test failed.
    assert "The largest difference in 6 losses is 0.0." in text
    assert re.search(r"The largest difference in \d{3} merged weights is 0\.0\.", text)
    first, second, third = map(float, re.search(r"Loss by epoch: (.*)", text)[1].split())
    assert third < second < first
    assert not re.search(TROUBLE, text)
    assert (plots, text.count("Cleanup verified"), text.count("Restored ")) == (1, 2, 1)
    # The resume needs the frozen weights again, and only the local site has a cache.
    assert hub.downloads.count("model.safetensors") == (2 if site.colab else 1)
