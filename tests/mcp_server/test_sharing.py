"""A notebook and its agents, and the HTTP server through which a kernel lends its manager."""

import re

import pytest
import requests
from mcp.client.oauth import BearerAuth

from colab_persist_ext import InvalidRequestError
from colab_persist_ext.mcp_server import http
from tests.mcp_server.agent import connect, serve
from tests.support.notebook import open_notebook

HELLO = {
    "jsonrpc": "2.0",
    "id": 1,
    "method": "initialize",
    "params": {
        "protocolVersion": "2025-06-18",
        "capabilities": {},
        "clientInfo": {"name": "test", "version": "1"},
    },
}


@pytest.mark.slow
def test_a_notebook_and_its_agents_share_a_runtime_and_a_variable(local, tmp_path):
    (tmp_path / "job.py").write_text("pass")
    with open_notebook(local, tmp_path) as notebook, serve(local, tmp_path) as agent:
        notebook.check("%%colab_run --cpu\nshared = ['notebook']")
        agent.run_code(code="shared.append('stdio')")
        job = agent.finish("run_script", script_path="job.py")
        assert (job["status"], job["runtime_cleanup"]) == ("completed", "pending")
        assert "Another client is using it" in job["detail"]

        shown = notebook.check("%colab_mcp").text
        (token_file,) = (local.home / "mcp").iterdir()
        token = token_file.read_text()
        assert token not in shown
        url = re.search(r"http://127\.0\.0\.1:\d+/mcp", shown)[0]
        with connect(url, auth=BearerAuth(token)) as guest:
            guest.run_code(code="shared.append('http')")

        notebook.check("%%colab_run -o shared\nshared.append('notebook')")
        assert notebook.check("print(*shared)").text == "notebook stdio http notebook\n"
        assert len(local.machines()) == 1
        assert agent.finish("safe_stop")["runtime_cleanup"] == "verified"


def test_http_admits_only_the_token_from_this_host_and_origin(local, tmp_path):
    server = http.serve(local.manager(), [tmp_path])
    bearer = f"Bearer {server.token_file.read_text()}"

    def status(**headers):
        headers["Accept"] = "application/json, text/event-stream"
        return requests.post(server.url, json=HELLO, headers=headers).status_code

    try:
        assert server.token_file.is_relative_to(local.home)
        assert server.token_file.stat().st_mode & 0o077 == 0
        assert status(Authorization=bearer) == 200
        assert status(Authorization=bearer, Origin=server.url.removesuffix("/mcp")) == 200
        assert status() == 401
        assert status(Authorization=bearer[:-1]) == 401
        assert status(Authorization="Bearer é") == 401
        assert status(Authorization=bearer, Host="rebound.invalid") == 421
        assert status(Authorization=bearer, Origin="https://page.invalid") == 403
        assert status(Authorization=bearer, Origin="http://localhost:1") == 403
    finally:
        server.stop()
    assert not server.token_file.exists()


def test_a_root_must_be_a_folder(local, tmp_path):
    with pytest.raises(InvalidRequestError, match="missing is not a folder"):
        http.serve(local.manager(), [tmp_path / "missing"])
