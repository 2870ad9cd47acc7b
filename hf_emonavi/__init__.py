"""EmoNAVI for Hugging Face Transformers. Importing the package makes `optim="emonavi"` available."""

from hf_emonavi.optim import EmoNavi
from hf_emonavi.trainer import EmoNaviTrainer, register

__all__ = ["EmoNavi", "EmoNaviTrainer"]

register()
