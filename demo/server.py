"""Start `transformers serve` on a free port of this machine, and ask it as any OpenAI client would."""

import contextlib
import json
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

HOST = "127.0.0.1"


@contextlib.contextmanager
def serving(model: Path, log: Path) -> Iterator[int]:
    """Yields the port, once the server listens."""
    with socket.create_server((HOST, 0)) as free:
        port = free.getsockname()[1]
    words = ["serve", str(model), "--host", HOST, "--port", str(port)]
    command = [sys.executable, "-m", "transformers.cli.transformers", *words]
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as server:
        try:
            while not _listens(port):
                if server.poll() is not None:
                    sys.exit(f"The server did not start:\n{log.read_text(errors='replace')}")
                time.sleep(0.2)
            yield port
        finally:
            server.terminate()


def _listens(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex((HOST, port)) == 0


def ask(port: int, model: Path, prompt: str, max_tokens: int) -> dict[str, Any]:
    """The greedy answer: its `message` and its `finish_reason`."""
    messages = [{"role": "user", "content": prompt}]
    body = {"model": str(model), "messages": messages, "temperature": 0, "max_tokens": max_tokens}
    request = urllib.request.Request(
        f"http://{HOST}:{port}/v1/chat/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=300) as response:
        return json.load(response)["choices"][0]
