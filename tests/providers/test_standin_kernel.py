"""The stand-in's kernel differs from stock ipykernel in the ways that Colab's does."""

import pytest

from tests.providers.rental import Rental, write_wheel
from tests.support.waiting import until


def test_the_kernel_is_colabs_and_hides_what_goes_to_descriptor_1(rental):
    assert "google.colab._shell.Shell" in rental.run("print(get_ipython())")
    assert "google.colab._kernel.Kernel" in rental.run("print(get_ipython().kernel)")
    assert rental.run("os.system('echo unseen'); time.sleep(0.1)") == ""


def test_a_command_has_a_terminal_and_the_variables_of_its_caller(rental):
    code = "def f(word):\n  !test -t 1 && echo {word}\n  a = %sx echo {word}s\n  print(a)\nf('a')"
    assert rental.run(code) == "a\nas\n['as']"
    notes = [message["metadata"] for message in rental.sent("!true", "colab_request")]
    kinds = ("cell_display_stdin", "cell_update_stdin", "cell_remove_stdin")
    assert notes == [{"colab_request_type": kind} for kind in kinds]


def test_a_command_swallows_an_interrupt(rental):
    request = rental.kernel.start("!echo begun; exec sleep 60\nprint('went on')")
    next(each for each in rental.kernel.messages(request) if each["msg_type"] == "stream")
    rental.request("POST", f"/api/kernels/{rental.kernel.id}/interrupt")
    assert rental.kernel.collect(request) == "^C\nwent on"


def test_captured_output_is_shown_under_a_tag_and_then_cleared(rental):
    sent = rental.sent("%sx echo hello", "display_data", "stream", "clear_output")
    tag, shown, untag, clear = (message["content"] for message in sent)
    assert (tag["data"], shown["text"]) == ({}, "hello\n")
    (name,) = tag["metadata"]["outputarea"]["add_tags"]
    assert untag["metadata"]["outputarea"]["remove_tags"] == clear["output_tags"] == [name]


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ({"data": {"exists": True, "access": True, "payload": "sesame"}}, "sesame"),
        ({"data": {"exists": True, "access": False}}, "NotebookAccessError"),
        ({"data": {"exists": False}}, "SecretNotFoundError"),
        ({"data": None}, "TimeoutException"),
        ({"error": "no"}, "MessageError"),
    ],
)
def test_a_secret_comes_from_the_client(rental, answer, expected):
    code = """
from google.colab import errors, userdata
try: print(userdata.get("KEY"))
except errors.Error as error: print(type(error).__name__)
"""
    assert rental.run(code, answer) == expected


def test_some_calls_need_colabs_page(rental):
    rental.run("from google.colab import auth, files, output; Path('result').touch()")
    for code in ("files.download('result')", "output.serve_kernel_port_as_iframe(80)"):
        shown = rental.sent(code, "display_data")[0]["content"]["data"]
        assert "google.colab.kernel" in shown["application/javascript"]
    assert rental.run("print(output.eval_js('1 + 1'))", {"data": 2}) == "2"
    assert rental.run("files.upload()", {"error": "no page"}) == "MessageError: no page"
    assert rental.run("auth.authenticate_user()").startswith("AuthorizationError")
    rental.vm.credentials.add("auth_user_ephemeral")
    assert rental.run("auth.authenticate_user()") == ""


@pytest.mark.slow
def test_packages_are_loaded_before_any_cell_and_no_kernel_starts_without_them(colab, tmp_path):
    colab.vm_environment["STANDIN_FULL_IMPORTS"] = "1"
    rental = Rental(colab, tmp_path)
    loaded = "print({'colabdep', 'numpy', 'PIL', 'matplotlib', 'ipywidgets'} - {*sys.modules})"
    assert rental.run(loaded) == "set()"
    (shown,) = rental.sent(f"%pip install {write_wheel(tmp_path, 'colabdep', '2')}", "display_data")
    warning = shown["content"]["data"]["application/vnd.colab-display-data+json"]["pip_warning"]
    assert warning == {"packages": ["colabdep"]}
    assert rental.run("import colabdep; print(colabdep.__version__)") == "1.0"

    rental.run("!pip uninstall --yes colabdep")
    rental.request("POST", "/api/kernels", json={})
    until(lambda: "google.colab._kernel.Kernel" in rental.vm.log)
