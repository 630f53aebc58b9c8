"""The ops, typed and documented. Each is also `torch.ops.precise.<name>`."""

from ._ops._op import publish
from ._ops.cast import cast
from ._ops.linear import linear
from ._ops.rms_norm import rms_norm
from ._ops.rotary import rotary
from ._ops.srelu import srelu
from ._ops.stochastic_round import stochastic_round

__all__ = ["cast", "linear", "rms_norm", "rotary", "srelu", "stochastic_round"]

publish(globals())
