"""The other eight members as classes. `directions.of_member` has their rules."""

from hf_emonavi.optim.emonavi import EmoNavi


class EmoFact(EmoNavi):
    """Scales a matrix's gradient by a statistic of its row and one of its column, and so keeps next to no state."""

    member = "fact"


class EmoLynx(EmoNavi):
    """Steps by the sign of a blend of the gradient and its momentum, as Lion does."""

    member = "lynx"


class EmoClan(EmoNavi):
    """EmoNavi while the run is calm, EmoFact above |σ| = 0.3, and EmoLynx above 0.6."""

    member = "clan"


class EmoZeal(EmoNavi):
    """For a matrix: EmoFact while the run is calm, a soft sign above |σ| = 0.1, and a cautious sign above 0.6."""

    member = "zeal"


class EmoNeco(EmoNavi):
    """EmoLynx's sign only where the gradient agrees with it, and a soft sign for |σ| from 0.2 to 0.5."""

    member = "neco"


class EmoSens(EmoNavi):
    """EmoNavi, leaving out entries whose gradient is below the cube-root filter."""

    member = "sens"


class EmoAiry(EmoNavi):
    """EmoFact with the cube-root filter."""

    member = "airy"


class EmoCats(EmoNavi):
    """EmoLynx with the cube-root filter."""

    member = "cats"
