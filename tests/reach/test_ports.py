"""A runtime's port, served here: plain requests, events and websockets, and nobody else's."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
import websocket

from colab_persist_ext import InvalidRequestError, NoRuntimeError
from tests.support.waiting import until

pytestmark = pytest.mark.slow

SERVER = """
import asyncio, os, threading, tornado.netutil, tornado.httpserver, tornado.web, tornado.websocket
class Echo(tornado.web.RequestHandler):
    def get(self): self.write(self.request.uri)
    def post(self): self.write(self.request.body[::-1])
class Events(tornado.web.RequestHandler):
    async def get(self):
        self.write("data: first\\n\\n"); await self.flush()
        while not os.path.exists(self.get_argument("gate")): await asyncio.sleep(0.02)
        self.write("data: second\\n\\n")
class Socket(tornado.websocket.WebSocketHandler):
    def on_message(self, message): self.write_message(message.upper())
async def serve():
    app = tornado.web.Application([("/events", Events), ("/ws", Socket), ("/.*", Echo)])
    tornado.httpserver.HTTPServer(app).add_sockets(sockets)
    await asyncio.Event().wait()
sockets = tornado.netutil.bind_sockets(0, "127.0.0.1")
port = sockets[0].getsockname()[1]
threading.Thread(target=lambda: asyncio.run(serve()), daemon=True).start()
"""


def serve(manager):
    return manager.forward(manager.run_cell(SERVER, outputs=["port"]).variables["port"])


@pytest.fixture(scope="module")
def manager(shared_cloud):
    return shared_cloud.manager()


@pytest.fixture(scope="module")
def forward(manager):
    return serve(manager)


def test_large_and_parallel_requests_pass_while_a_job_runs(manager, forward):
    job = manager.detach_cell("import time; time.sleep(600)")
    body = bytes(range(256)) * 40_000
    assert requests.post(forward.url, body).content == body[::-1]
    with ThreadPoolExecutor(8) as pool:
        texts = pool.map(lambda n: requests.get(f"{forward.url}{n}?a=b").text, range(24))
        assert list(texts) == [f"/{n}?a=b" for n in range(24)]
    manager.cancel(job.id)


def test_events_and_websockets_outlive_a_reconnect_and_a_new_token(forward, shared_cloud, tmp_path):
    events = requests.get(f"{forward.url}events", {"gate": tmp_path / "go"}, stream=True)
    lines = filter(None, events.iter_lines(1))
    assert next(lines) == b"data: first"
    talk = websocket.create_connection(f"ws{forward.url[4:]}ws", timeout=60)
    for word in ("one", "two", "three"):
        talk.send(word)
        shared_cloud.colab.expire_tokens()
        shared_cloud.colab.vm.drop_websockets(replay=False)
        assert talk.recv() == word.upper()
    talk.close()
    (tmp_path / "go").touch()
    assert list(lines) == [b"data: second"]


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "rebound.example"},
        {"Origin": "https://other.example"},
        {"Origin": "null"},
        {"Referer": "http://localhost:3000/"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
    ],
    ids=str,
)
def test_other_pages_are_refused(forward, headers):
    with requests.Session() as browser:
        assert browser.get(forward.url, headers={"Sec-Fetch-Site": "none"}).text == "/"
        assert browser.get(forward.url, headers=headers).status_code == 403


def test_the_entrance_leads_only_inside(forward):
    page = requests.get(
        f'{forward.entrance}/other.example/"</script>', headers={"Sec-Fetch-Site": "cross-site"}
    )
    assert (
        page.text
        == '<script>location.replace("/other.example/%22%3C/script%3E" + location.hash)</script>'
    )
    assert forward.url.startswith("http://127.0.0.1:")


def test_a_port_with_no_server_says_so_and_can_be_stopped(manager, forward):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        empty = manager.forward(unused.getsockname()[1])
        assert "No web server answers" in requests.get(empty.url).text
    assert [manager.stop_forwarding(empty.port) for _ in range(2)] == [True, False]
    with pytest.raises(requests.ConnectionError):
        requests.get(empty.url)
    with pytest.raises(InvalidRequestError, match="not a port"):
        manager.forward(70_000)


def test_a_tab_that_polls_neither_keeps_a_runtime_nor_rents_one(local):
    manager = local.manager(idle_seconds=4)
    with pytest.raises(NoRuntimeError):
        manager.forward(6006)
    forward = serve(manager)
    assert requests.get(forward.url).ok
    until(lambda: requests.get(forward.url).status_code == 503 and not local.machines())
    assert requests.get(forward.url).status_code == 503
    assert local.machines() == []
