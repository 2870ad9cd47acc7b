"""`emonavi export`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from hf_emonavi import console
from hf_emonavi.cli.trying import add_model_arguments


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="emonavi export", description="Write a model for llama.cpp and Ollama.")
    add_model_arguments(parser)
    parser.add_argument("--format", choices=["gguf"], default="gguf")
    parser.add_argument("--quantize", type=str.upper, metavar="TYPE", help="one of llama.cpp's, such as Q8_0 or Q4_K_M")
    parser.add_argument("--output_dir", type=lambda name: Path(name).expanduser(), required=True)
    parser.add_argument("--overwrite_output_dir", action="store_true", help="replace model.gguf and the Modelfile")
    parser.add_argument("--llama_cpp", type=Path, metavar="FOLDER", help="a clone, for what is not on the PATH")
    args = parser.parse_args(argv)

    from hf_emonavi.recipes.export import export

    with console.quiet_libraries():
        export(args)
    return 0
