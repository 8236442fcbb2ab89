"""Runs a command beside a server that stands in for every tracker and for the Hub.

Usage: services.py COMMAND...  The command is ended at its first request that could publish.
"""

import http.server
import os
import subprocess
import sys
import threading

import psutil

published = threading.Event()


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        if "/api/2.0/" in self.path:  # MLflow looks for the experiment before it creates one
            published.set()
        self.answer(404)

    def do_POST(self):
        if "validate" not in self.path:
            published.set()
        self.answer(200)

    do_HEAD, do_PUT = do_GET, do_POST

    def answer(self, status):
        self.send_response(status)
        self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("Content-Length", "2")
        self.end_headers()
        self.wfile.write(b"{}")


if __name__ == "__main__":
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}"
    addresses = ("URL", "HF_ENDPOINT", "WANDB_BASE_URL", "MLFLOW_TRACKING_URI")
    os.environ.update(
        dict.fromkeys(addresses, url),
        **dict.fromkeys(("HF_TOKEN", "WANDB_API_KEY", "COMET_API_KEY"), "0" * 40),
        **dict.fromkeys(("WANDB_ERROR_REPORTING", "COMET_ERROR_TRACKING_ENABLE"), "false"),
        **dict.fromkeys(("MLFLOW_DISABLE_TELEMETRY", "HF_HUB_DISABLE_TELEMETRY"), "true"),
        COMET_URL_OVERRIDE=f"{url}/clientlib/",
        COMET_AUTO_LOG_ENV_DETAILS="false",
        NO_PROXY="127.0.0.1",
    )
    command = subprocess.Popen(sys.argv[1:])
    while command.poll() is None and not published.wait(0.05):
        pass
    for process in psutil.Process().children(recursive=True):
        process.kill()
    print("published:", published.is_set())
