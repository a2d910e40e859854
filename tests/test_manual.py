"""The manual's links lead somewhere, and the messages that it explains exist."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.+)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    broken = []
    for page in [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, path, anchor))
    assert broken == []


def test_troubleshooting_quotes_real_messages():
    trees = (ast.parse(path.read_text()) for path in (ROOT / "colab_persist_ext").rglob("*.py"))
    texts = [str(n.value) for tree in trees for n in ast.walk(tree) if isinstance(n, ast.Constant)]
    quoted = re.findall(r"(?m)^\| `(.+?)` \|", (ROOT / "docs/troubleshooting.md").read_text())
    assert len(quoted) > 20
    assert [words for words in quoted if not any(words in text for text in texts)] == []
