"""Find and call llama.cpp's converter, quantizer and server."""

import contextlib
import http.client
import importlib.util
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hf_emonavi.data.tokens import IGNORED, Example
from hf_emonavi.errors import UserError

PROGRAMS = ("convert_hf_to_gguf.py", "llama-quantize", "llama-server")
INSTALL = """To install llama.cpp, and its converter, which only its source has:
  conda install -c conda-forge llama.cpp    # or: brew install llama.cpp
  git clone --depth 1 https://github.com/ggml-org/llama.cpp
  pip install sentencepiece
Then add --llama_cpp llama.cpp to this command."""
LOOPBACK = "127.0.0.1"
SHOWN_LINES = 5  # Of a program that has failed.


@dataclass(frozen=True)
class Server:
    port: int

    def ask(self, path: str, body: dict[str, Any] | None = None) -> Any:
        with contextlib.closing(http.client.HTTPConnection(LOOPBACK, self.port)) as connection:
            connection.request("POST" if body else "GET", path, json.dumps(body) if body else None)
            response = connection.getresponse()
            text = response.read().decode(errors="replace")
        if response.status != http.HTTPStatus.OK:
            raise ConnectionError(f"llama-server refused {path}: {text[:300]}")
        return json.loads(text)

    def prompt_tokens(self, messages: Sequence[dict[str, str]]) -> list[int]:
        """What the model is given when a client sends this chat."""
        prompt = self.ask("/apply-template", {"messages": messages})["prompt"]
        return list(self.ask("/tokenize", {"content": prompt, "add_special": True})["tokens"])

    def score(self, example: Example) -> tuple[float, bool]:
        """The mean loss of the labelled tokens, and whether each of them is the likeliest."""
        ids, losses, right = example["input_ids"], [], True
        for at, label in enumerate(example["labels"]):
            if label != IGNORED:  # The bias forces the token, and leaves the reported probabilities as they were.
                forced = {"prompt": ids[:at], "n_predict": 1, "n_probs": 1, "logit_bias": [[label, 1e4]]}
                found = self.ask("/completion", forced | {"temperature": 0}).get("completion_probabilities")
                for token in found or ():  # It reports none for a token that is only the start of a character.
                    losses.append(-token["logprob"])
                    right &= token["top_logprobs"][0]["id"] == label
        return sum(losses) / max(1, len(losses)), right


@dataclass(frozen=True)
class LlamaCpp:
    converter: str
    quantizer: str
    server: str

    @classmethod
    def find(cls, folder: Path | None) -> "LlamaCpp":
        """In a clone or an installation, and then on the PATH."""
        own = [str(folder.expanduser().absolute() / part) for part in ("", "build/bin", "bin")] if folder else []
        path = os.pathsep.join([*own, *os.get_exec_path()])
        found = {name: shutil.which(name, os.F_OK, path) or "" for name in PROGRAMS}
        missing = [name for name in PROGRAMS if not found[name]]
        missing += [] if importlib.util.find_spec("sentencepiece") else ["sentencepiece"]
        if missing:
            raise UserError(f"Cannot find {', '.join(missing)}. {INSTALL}")
        return cls(*found.values())

    def types(self) -> list[str]:
        usage = subprocess.run([self.quantizer, "--help"], capture_output=True, text=True, check=False).stdout
        return re.findall(r"^ *\d+ +or +(\w+) ", usage, re.MULTILINE)

    def convert(self, model: Path, file: Path, kind: str, name: str) -> None:
        _call([sys.executable, self.converter, model, "--outfile", file, "--outtype", kind, f"--model-name={name}"])

    def quantize(self, source: Path, file: Path, kind: str) -> None:
        _call([self.quantizer, source, file, kind])

    @contextlib.contextmanager
    def serving(self, file: Path, context: int) -> Iterator[Server]:
        with socket.socket() as free:
            free.bind((LOOPBACK, 0))
            server = Server(free.getsockname()[1])
        flags = f"--host {LOOPBACK} --port {server.port} --ctx-size {context} --parallel 1 --jinja".split()
        log = file.with_suffix(".log")
        with (
            log.open("wb") as output,
            subprocess.Popen([self.server, "--model", file, *flags], stdout=output, stderr=output) as process,
        ):
            try:
                while not _is_ready(server):
                    if process.poll() is not None:
                        raise UserError(f"llama-server cannot load the file:\n{_last_lines(log.read_bytes())}")
                    time.sleep(0.1)
                yield server
            finally:
                process.kill()


def _is_ready(server: Server) -> bool:
    with contextlib.suppress(ConnectionError):
        return bool(server.ask("/health"))
    return False


def _call(command: Sequence[str | Path]) -> None:
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False)
    if done.returncode:
        program = Path(command[command[0] == sys.executable]).name
        raise UserError(f"llama.cpp's {program} failed:\n{_last_lines(done.stdout)}")


def _last_lines(output: bytes) -> str:
    return "\n".join(output.decode(errors="replace").splitlines()[-SHOWN_LINES:])
