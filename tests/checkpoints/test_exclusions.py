import codecs
import random
import subprocess

import pytest

from colab_persist_ext.checkpoints import Exclusions, SaveOptions
from colab_persist_ext.checkpoints.saving.secrecy import SecretFoundError, SecretSearch
from colab_persist_ext.errors import InvalidRequestError
from tests.checkpoints.trees import KIB, MIB, contents, noise, settle, write

SECRET = b"hf_0123456789abcdef"


def test_caches_environments_and_keys_stay_behind_and_are_named(site, workspace):
    unwanted = [".env", ".env.local", "a.partial", "src/__pycache__/a.pyc", "deploy/id_rsa"]
    unwanted += ["tls.pem", "my-env/pyvenv.cfg", "my-env/lib/a.py", "conda/conda-meta/history"]
    wanted = ["environment.yml", "env/cartpole.py", "deploy/id_rsa.pub", "src/keys.py", ".git/HEAD"]
    write(workspace.root, dict.fromkeys(unwanted + wanted, "x"))
    workspace.save("timed")
    other = site.workspace("second")
    assert other.restore().checkpoint.left_out == (
        *(".env", ".env.local", "a.partial", "conda/", "my-env/", "tls.pem"),
        *("deploy/id_rsa", "src/__pycache__/"),
    )
    assert sorted(contents(other.root)) == sorted(wanted)


def test_the_list_of_names_is_bounded_and_starts_at_the_top(workspace):
    write(workspace.root, {f"a/{n}.partial": "" for n in range(200)} | {"z.key": ""})
    left_out = workspace.save("timed").checkpoint.left_out
    assert (len(left_out), left_out[0]) == (50, "z.key")


@pytest.mark.parametrize("path", [".git/config", "lib/.git/modules/a/b/config", ".gitconfig"])
@pytest.mark.parametrize(
    ("line", "excluded"),
    [
        ("url = https://me:token@example.com/a.git", True),
        ("url = https://ghp_token@example.com/a.git", True),
        ("extraHeader = AUTHORIZATION: basic abc", True),
        ("url = https://example.com/a.git", False),
        ("url = ssh://git@example.com/a.git", False),
        ("email = me@example.com", False),
    ],
)
def test_a_git_config_stays_behind_only_with_a_credential(tmp_path, path, line, excluded):
    write(tmp_path, {path: f"[section]\n\t{line}\n"})
    assert Exclusions(tmp_path).excludes(path) is excluded
    assert not Exclusions(tmp_path, [f"!{path}"]).excludes(path)


def test_options_override_the_ignore_file_which_overrides_the_defaults(site):
    workspace = site.workspace(exclude=("!keep.log", "data/"))
    names = [".env.example", ".env", "a.log", "keep.log", "data/a", "sub/data"]
    write(workspace.root, dict.fromkeys(names, "") | {".colabignore": "*.log\n!.env.example\n"})
    workspace.save("timed")
    kept = [".colabignore", ".env.example", "keep.log", "sub/data"]
    assert sorted(contents(site.restore())) == kept


@pytest.mark.parametrize(
    "data",
    [
        codecs.BOM_UTF8 + b"data/\r\n*.log\r\n",
        "data/\r\n*.log".encode("utf-16"),
        "# données\n\n./data/  \r*.log\n".encode("cp1252"),
    ],
)
def test_an_ignore_file_works_however_it_was_saved(tmp_path, data):
    write(tmp_path, {".colabignore": data})
    rules = Exclusions(tmp_path)
    assert rules.excludes("data", is_folder=True)
    assert (rules.excludes("a.log"), rules.excludes("a.txt")) == (True, False)


@pytest.mark.parametrize("pattern", ["[z-a].txt", "run[[:digits:]]"])
def test_a_pattern_that_cannot_work_is_named(tmp_path, pattern):
    with pytest.raises(InvalidRequestError, match="is not valid"):
        Exclusions(tmp_path, [pattern])


def test_patterns_mean_what_they_mean_to_git(site):
    rng = random.Random(5)
    folders = ["", "a/", "b/", "a/b/", "a/a/", "b/a/c/", "ab/"]
    files = [folder + name for folder in folders for name in ("x.py", "y.txt", "c.d", "#z", "[q]")]
    parts = [
        "a",
        "b",
        "c",
        "*",
        "**",
        "?",
        "*.py",
        "a*",
        "[ab]",
        "[!a]*",
        "[x-y].*",
        r"\#z",
        r"\[q]",
        "[[:lower:]].[![:digit:]]*",
    ]
    root = site.folder / "git"
    write(root, dict.fromkeys(files, ""))
    subprocess.run(["git", "init", "-q", root], check=True)

    def pattern():
        middle = "/".join(rng.choices(parts, k=rng.choice([1, 1, 2, 3])))
        return rng.choice(["", "", "/", "!", "!/"]) + middle + rng.choice(["", "", "/"])

    for _ in range(150):
        patterns = [pattern() for _ in range(rng.randint(1, 4))]
        (root / ".git/info/exclude").write_text("\n".join(patterns))
        command = ["git", "ls-files", "--others", "--exclude-standard"]
        by_git = subprocess.check_output(command, cwd=root, text=True).split()
        rules = Exclusions(root, patterns)
        by_us = [
            file
            for file in files
            if not rules.excludes(file)
            and not any(rules.excludes(file[:at], True) for at, c in enumerate(file) if c == "/")
        ]
        assert sorted(by_us) == sorted(by_git), patterns


def test_a_file_with_a_secret_is_named_and_none_of_it_is_stored(site, small_packs):
    workspace = site.workspace(secrets=(SECRET, b""))
    write(workspace.root, {"dump.bin": noise(3 * MIB) + SECRET, "a.py": b"k=" + SECRET, "b": "b"})
    write(workspace.state, {"variables.pkl": SECRET})
    saved = workspace.save("timed")
    assert saved.checkpoint.left_out == ("(state) variables.pkl", "a.py", "dump.bin")
    assert saved.bytes_written < 4 * KIB
    assert contents(site.restore()) == {"b": b"b"}
    assert not workspace.has_changes()
    write(workspace.root, {"a.py": "k=None"})
    assert workspace.save("timed").checkpoint.left_out == ("(state) variables.pkl", "dump.bin")


def test_a_secret_stays_out_of_names_links_and_messages(site):
    workspace, text = site.workspace(secrets=(SECRET,)), SECRET.decode()
    write(workspace.root, {f"{text}.txt": "x"})
    (workspace.root / "link").symlink_to(f"/run/{text}")
    checkpoint = workspace.save("manual", f"uses {text}").checkpoint
    assert checkpoint.left_out == ("[secret].txt", "link")
    assert (checkpoint.message, checkpoint.files) == ("uses [secret]", 0)
    assert text not in repr(workspace.options)


def test_a_new_secret_is_looked_for_in_files_that_were_saved_before(site, workspace):
    write(workspace.root, {"a.py": SECRET})
    settle(workspace.root)
    workspace.save("timed")
    workspace.options = SaveOptions(secrets=(SECRET,))
    assert workspace.save("timed").checkpoint.left_out == ("a.py",)
    assert contents(site.restore()) == {}


@pytest.mark.parametrize("cut", range(1, len(SECRET)))
def test_no_part_of_a_secret_that_spans_two_chunks_is_passed_on(cut):
    pieces = [b"clean", b"..." + SECRET[:cut], SECRET[cut:] + b"..."]
    screened = SecretSearch([SECRET]).screen(pieces)
    assert next(screened) == b"clean"
    with pytest.raises(SecretFoundError):
        next(screened)
