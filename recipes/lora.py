"""Fine-tune with a LoRA adapter: `accelerate launch recipes/lora.py --model_name_or_path MODEL --train_file FILE`.

The same program as `emonavi lora`. See recipes/lora.yaml and docs/reference/recipes.md.
"""

import sys

from hf_emonavi.cli import main

if __name__ == "__main__":
    sys.exit(main(["lora", *sys.argv[1:]]))
