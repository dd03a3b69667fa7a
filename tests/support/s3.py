"""A real S3 server, rclone's, on loopback."""

import http.client
import http.server
import os
import shutil
import socket
import subprocess
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.support.project import ROOT
from tests.support.toy import wait_until

RCLONE = ROOT / ".ci/cache/s3/bin/rclone"
KEY, SECRET = "testing-key-4711", "testing-secret-0815"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def s3_environment(port):
    """All that leads an S3 client to this port, and to nowhere else."""
    return {
        "HTPFLOW_REMOTE": "s3://bucket/cache",
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "FSSPEC_S3_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
    }


@dataclass
class S3:
    """`folder` holds the objects of the cache."""

    folder: Path
    env: dict


def rclone():
    """Its path, or None if there is none that can serve S3."""
    for program in filter(None, map(shutil.which, (RCLONE, "rclone"))):
        if b"--auth-key" in subprocess.run([program, "serve", "s3", "--help"], capture_output=True).stdout:
            return program
    return None


@contextmanager
def s3_server(program, folder):
    (folder / "bucket").mkdir(parents=True)
    port = free_port()
    # Keep rclone's directory cache: at `--dir-cache-time 0s` its timers spin, and requests starve.
    options = ["--addr", f"127.0.0.1:{port}", "--auth-key", f"{KEY},{SECRET}"]
    options += ["--etag-hash", ""]  # Or it hashes the whole object for each request, which S3 does not.
    command = [program, "serve", "s3", folder, *options, "--config", os.devnull]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            wait_until(lambda: is_listening(port))
            yield S3(folder / "bucket/cache", s3_environment(port))
        finally:
            server.kill()


@contextmanager
def without_list_bucket(s3):
    """The same server under a policy that lacks s3:ListBucket, which rclone cannot express.

    As on S3, a listing is denied, and so is a request for a missing key. Gives the client's environment.
    """

    class Policy(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"  # An upload waits for "100 Continue".

        def relay(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            server = http.client.HTTPConnection(s3.env["AWS_ENDPOINT_URL"].removeprefix("http://"))
            server.request(self.command, self.path, body or None, dict(self.headers))
            reply = server.getresponse()
            status, headers, body = reply.status, reply.getheaders(), reply.read()
            server.close()
            if status == 404 or (status == 200 and "list-type" in self.path):
                status, headers, body = 403, [], b"<Error><Code>AccessDenied</Code></Error>"
            self.send_response_only(status)
            for name, value in (*headers, ("Connection", "close")):
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

        do_GET = do_HEAD = do_PUT = do_POST = relay

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Policy) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.01]).start()
        try:
            yield s3_environment(proxy.server_port)
        finally:
            proxy.shutdown()
