"""`.gitignore` and `.colabignore`, as editors and shells on any system write them."""

import pytest

from colab_persist_ext.checkpoints.saving.ignore_rules import Rules, read_ignore_file
from colab_persist_ext.errors import InvalidRequestError
from tests.checkpoints.trees import write

IGNORED = ["a.log", "data/big", "out/raw/x", "上海数据/x"]
KEPT = ["a.py", "out/y"]
LINES = "*.log\r\ndata/\r\nout/raw\r\n"
CHINESE = "上海数据/\r\n"


def wide(text):
    return text.encode("utf-16-le")


SPELLINGS = {
    "clean": (LINES + CHINESE).encode(),
    "utf-16": (LINES + CHINESE).encode("utf-16"),
    "utf-16-be": ("\ufeff" + CHINESE + LINES).replace("\r", "").encode("utf-16-be"),
    "appended-by-powershell": CHINESE.encode() + wide(LINES),
    "appended-with-a-mark": CHINESE.encode() + LINES.encode("utf-16"),
    "appended-to-utf-16": LINES.encode("utf-16") + CHINESE.encode(),
    "appended-in-turns": b"*.log\n" + wide("data/\r\n") + CHINESE.encode() + wide("out/raw\r\n"),
    "backslashes": "*.log \t\ndata\\\nout\\raw\\*\n.\\上海数据\\\n".encode(),
    "joined": LINES.encode("utf-8-sig") + CHINESE.encode("utf-8-sig"),
}


def test_a_source_is_the_same_however_its_ignore_files_were_written(local, tmp_path):
    for spelling, data in SPELLINGS.items():
        write(
            tmp_path / "source" / spelling, dict.fromkeys(IGNORED + KEPT, "") | {".gitignore": data}
        )
    manager = local.manager()
    manager.run_cell("", source=tmp_path / "source")
    for spelling, data in SPELLINGS.items():
        there = local.workspace() / spelling
        sent = {path.relative_to(there).as_posix() for path in there.rglob("*") if path.is_file()}
        assert sent == {".gitignore", *KEPT}, spelling

        write(
            root := tmp_path / spelling, dict.fromkeys(IGNORED + KEPT, "") | {".colabignore": data}
        )
        manager.run_cell("", source=root)
        assert not any((local.workspace() / name).exists() for name in IGNORED), spelling


@pytest.mark.parametrize("name", [".gitignore", "sub/.gitignore", ".colabignore"])
@pytest.mark.parametrize(
    ("line", "problem"),
    [
        (b"[z-a]\n", "is not valid: bad character range z-a"),
        ("données/\n".encode("cp1252"), "is not UTF-8"),
        (wide("数据/\r\n"), "is not UTF-8"),
    ],
)
def test_a_line_that_cannot_be_understood_is_named(local, tmp_path, name, line, problem):
    write(tmp_path / "source", {name: b"# Logs\r\n*.log\r\n" + line})
    with pytest.raises(InvalidRequestError, match=f"source/{name}, line 3 {problem}"):
        local.manager().run_cell("", source=tmp_path / "source")
    assert not local.machines()


@pytest.mark.parametrize(
    ("line", "ignored", "kept"),
    [(r"*\.pyc", "a.pyc", "a.py"), (r"\*", "*", "a"), (r"a\ b", "a b", "a"), (r"\!a", "!a", "a")],
)
def test_an_escape_still_means_what_it_means_to_git(tmp_path, line, ignored, kept):
    write(tmp_path, {".gitignore": line})
    rules = Rules(read_ignore_file(tmp_path / ".gitignore"))
    assert (rules.verdict(ignored, False), rules.verdict(kept, False)) == (True, None)
