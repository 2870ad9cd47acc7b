"""The optimizer: the code that touches weights, under the direction of `hf_emonavi.control`."""

from hf_emonavi.optim.emonavi import EmoNavi

__all__ = ["EmoNavi"]
