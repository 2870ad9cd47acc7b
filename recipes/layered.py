"""Fine-tune in stages: `accelerate launch recipes/layered.py --config recipes/layered.yaml`.

The same program as `emonavi layered`. See recipes/layered.yaml and docs/guides/layered.md.
"""

import sys

from hf_emonavi.cli import main

if __name__ == "__main__":
    sys.exit(main(["layered", *sys.argv[1:]]))
