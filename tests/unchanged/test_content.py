"""One project at a time works in /content, and its files are saved as any workspace's are."""

import pytest

from colab_persist_ext import Caller, InvalidRequestError
from tests.support.sites import printed

LIST = "import os; print(sorted(n for n in os.listdir('/content') if n.endswith('.txt')))"


@pytest.mark.slow
def test_its_files_are_sent_fetched_saved_and_rolled_back(site, here, events):
    manager, inside = site.manager(), {"in_content": True}
    manager.run_cell("open('before.txt', 'w').write('1')")
    manager.run_cell("open('/content/x.txt', 'w').write('x'); open('.env', 'w').close()", **inside)
    (here / "sent.txt").write_text("sent")
    manager.put(here / "sent.txt")
    assert printed(manager, LIST, **inside) == "['before.txt', 'sent.txt', 'x.txt']\n"
    manager.get("", here / "all")
    assert {p.name for p in (here / "all").iterdir()} == {
        ".env",
        "before.txt",
        "outputs",
        "sent.txt",
        "x.txt",
    }

    (first,) = manager.save(listener=events)
    assert (first.files, "Left out: .env" in events.told) == (3, True)
    manager.run_cell("os.remove('x.txt'); open('y.txt', 'w').close()", **inside)
    manager.restore(first.snapshot, replace=True)
    assert printed(manager, LIST, **inside) == "['before.txt', 'sent.txt', 'x.txt']\n"
    assert (site.content() / ".env").exists()

    manager.stop()
    assert (
        printed(manager, "print(open('x.txt').read(), os.path.basename(os.getcwd()))")
        == "x content\n"
    )


@pytest.mark.slow
def test_a_second_project_is_refused_until_the_first_is_no_longer_in_use(local, here):
    def run(manager, name, code):
        return printed(
            manager, code, project=name, in_content=True, caller=Caller(here, f"{name}.ipynb")
        )

    first, second = local.manager(), local.manager()
    run(first, "a", "model = 'a'; open('a.txt', 'w').close()")
    with pytest.raises(InvalidRequestError, match=r"nothing was run\. Project 'a' works there"):
        run(second, "b", "pass")
    first.close()
    assert run(second, "b", f"open('b.txt', 'w').close()\n{LIST}") == "['b.txt']\n"
    second.close()
    assert run(first, "a", f"print(model)\n{LIST}") == "a\n['a.txt']\n"
    assert {saved.project: saved.files for saved in first.stop().checkpoints} == {"a": 1, "b": 1}


def test_another_projects_files_there_are_never_taken_over(local):
    manager = local.manager()
    manager.run_cell("open('../../theirs.txt', 'w').close()")
    with pytest.raises(InvalidRequestError, match=r"'default' has files there \(theirs.txt\)"):
        manager.run_cell("pass", project="b", in_content=True)


def test_a_users_globs_find_only_the_users_files(local):
    code = (
        "import glob; open('data.zip', 'w').close()\n"
        "print(glob.glob('**/*.zip', recursive=True), glob.glob('*.py') + glob.glob('*.json'))"
    )
    assert printed(local.manager(), code, in_content=True) == "['data.zip'] []\n"
