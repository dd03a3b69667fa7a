"""Models from a hub: a small server on loopback, and the real client."""

import hashlib
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import onnx
import pytest

from htpflow.errors import HtpflowError
from htpflow.stages.inputs.actions import download
from tests.support.small import small_model, small_project

COMMIT = "c0ffee00" * 5


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.asked.append(self.path)
        if self.server.refusal:
            self.send_response(self.server.refusal[0])
            self.send_header("X-Error-Code", self.server.refusal[1])
            self.end_headers()
            return b""
        revision, _, name = self.path.removeprefix("/team/net/resolve/").partition("/")
        path = self.server.folder / name
        data = path.read_bytes() if path.is_file() else b""
        self.send_response(200 if data else 404)
        if not data:
            self.send_header("X-Error-Code", "EntryNotFound")
        # Once the model is fetched, the branch moves on.
        moved = revision == "main" and not name.endswith(".onnx")
        self.send_header("X-Repo-Commit", COMMIT[::-1] if moved else COMMIT)
        self.send_header("ETag", hashlib.sha256(data).hexdigest())
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        return data

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.asked, server.refusal = tmp_path / "hub", [], None
        (server.folder / "onnx").mkdir(parents=True)
        onnx.save(
            small_model(), server.folder / "onnx/net.onnx", save_as_external_data=True, location="weights"
        )
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def project_of(hub, folder, file):
    project = small_project(folder, model={"hub": "team/net", "revision": "main", "file": file})
    project.env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(folder / "hf")}
    return project


@pytest.mark.slow
def test_a_revision_is_resolved_once_for_the_model_and_its_weights(hub, tmp_path):
    project = project_of(hub, tmp_path / "project", "onnx/net.onnx")
    assert project.run("--stage", "model").ok().ran == {"model"}
    assert f"/team/net/resolve/{COMMIT}/onnx/weights" in hub.asked
    hub.asked.clear()
    assert (project.run("--stage", "model").ok().having("fresh"), hub.asked) == ({"model"}, [])


def test_a_file_that_the_hub_lacks_is_named(hub, tmp_path):
    outcome = project_of(hub, tmp_path / "project", "nope.onnx").run()
    assert (outcome.code, "has no file 'nope.onnx' at main" in outcome.err) == (2, True)


@pytest.mark.parametrize(
    ("refusal", "code", "words"),
    [
        ((403, "GatedRepo"), 2, "is gated. Accept its terms"),
        ((404, "RepoNotFound"), 2, "no repository 'team/net'"),
        ((403, ""), 3, "answered 403 .* HF_TOKEN"),
        ((429, ""), 3, "answered 429 .* rate limit"),
        ((503, ""), 3, "answered 503 .* later"),
        ((200, ""), 3, "is not a hub's"),
        (None, 3, "HF_HUB_OFFLINE is set"),
    ],
)
def test_a_failed_download_names_its_true_cause(hub, tmp_path, monkeypatch, refusal, code, words):
    hub.refusal = refusal
    local = {"endpoint": f"http://127.0.0.1:{hub.server_port}", "cache_dir": tmp_path / "hf", "token": False}
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", partial(huggingface_hub.hf_hub_download, **local))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", not refusal)
    monkeypatch.setattr("time.sleep", lambda _: None)  # The client backs off and tries again.
    monkeypatch.setenv("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    with pytest.raises(HtpflowError, match=words) as caught:
        download("team/net", "net.onnx", "main")
    assert caught.value.exit_code == code
