"""Fine-tune all weights: `accelerate launch recipes/full.py --model_name_or_path MODEL --train_file FILE`.

The same program as `emonavi full`. See recipes/full.yaml and docs/reference/recipes.md.
"""

import sys

from hf_emonavi.cli import main

if __name__ == "__main__":
    sys.exit(main(["full", *sys.argv[1:]]))
