"""The optimizers: the code that touches weights, under the direction of `hf_emonavi.control`."""

from hf_emonavi.optim.emonavi import EmoNavi
from hf_emonavi.optim.family import EmoAiry, EmoCats, EmoClan, EmoFact, EmoLynx, EmoNeco, EmoSens, EmoZeal
from hf_emonavi.optim.state import state_bytes

CLASSES: dict[str, type[EmoNavi]] = {EmoNavi.member: EmoNavi} | {cls.member: cls for cls in EmoNavi.__subclasses__()}

__all__ = [
    "CLASSES",
    "EmoAiry",
    "EmoCats",
    "EmoClan",
    "EmoFact",
    "EmoLynx",
    "EmoNavi",
    "EmoNeco",
    "EmoSens",
    "EmoZeal",
    "state_bytes",
]
