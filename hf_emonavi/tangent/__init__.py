"""How the result of a run depends on one of its settings, by forward-mode differentiation of the whole run."""

from hf_emonavi.tangent.analysis import Answer, Trace, follow
from hf_emonavi.tangent.training import trace

__all__ = ["Answer", "Trace", "follow", "trace"]
