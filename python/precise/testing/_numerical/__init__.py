"""Checking a backward against finite differences.

The stages, each a module: `lines` samples the function, and `ladder` reads slopes from the samples.
`jacobian`, `probes` and `integrals` compare those with the backward, and add rows to a tensor's
`evidence`. `review` tests each disagreement a second time, and `verdict` concludes. `groups` lets
many tensors share their probes, and `schedule` divides the calls among them all.
"""

from .schedule import check_numerically

__all__ = ["check_numerically"]
