"""`python -m hf_emonavi`, and so `accelerate launch -m hf_emonavi`."""

import sys

from hf_emonavi.cli import main

if __name__ == "__main__":
    sys.exit(main())
