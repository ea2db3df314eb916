"""`vllm serve` on loopback, as a user runs it."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request


class Server:
    def __init__(self, port, log):
        self._address, self._log = f"http://127.0.0.1:{port}", log
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def log(self):
        return self._log.read_text()

    def is_up(self):
        try:
            return self._opener.open(f"{self._address}/health").status == 200
        except OSError:
            return False

    def complete(self, prompt, **options):
        body = json.dumps({"prompt": prompt, "temperature": 0} | options).encode()
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{self._address}/v1/completions", body, headers)
        with self._opener.open(request) as response:
            assert response.status == 200
            return json.load(response)


@contextlib.contextmanager
def serving(folder, model, *arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(model)]
    command += ["--host", "127.0.0.1", "--port", str(port), "--enable-prompt-tokens-details"]
    command += ["--enforce-eager", "--dtype", "float32", *arguments]
    log = folder / f"{port}.log"
    with log.open("w") as output:
        process = subprocess.Popen(
            command,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    server = Server(port, log)
    try:
        while not server.is_up():
            assert process.poll() is None, "The server did not start."
            time.sleep(0.2)
        yield server
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        print(server.log())
