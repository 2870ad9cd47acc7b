"""EmoNAVI under the Hugging Face Trainer."""

from hf_emonavi.trainer.bridge import card_section, find_optimizer, is_emonavi
from hf_emonavi.trainer.callback import TrainingFailed
from hf_emonavi.trainer.patches import wrap_trainer
from hf_emonavi.trainer.settings import mark_as_set, resolve
from hf_emonavi.trainer.subclass import EmoNaviTrainer, WithEmoNavi

__all__ = [
    "EmoNaviTrainer",
    "TrainingFailed",
    "WithEmoNavi",
    "card_section",
    "find_optimizer",
    "is_emonavi",
    "mark_as_set",
    "resolve",
]

wrap_trainer()
