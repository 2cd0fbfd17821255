"""What both engines mean by routed experts.

Row `t` holds the experts that token `t` went to in the forward pass that drew or scored token
`t + 1`. Reading the token again, after a swap or a preemption, does not change it. The layers are
those that have experts, in order, and each layer's experts are sorted.
"""

from typing import Any

import numpy as np

from rollout_spool.records.request import Sampling

DENSE = "`return_routed_experts` needs a mixture-of-experts model, and this one is dense"


def dtype_name(experts: int) -> str:
    return "uint8" if experts <= 256 else "int16"


def can_resume(sampling: Sampling) -> bool:
    """Progress holds no experts, so the next engine finds them by reading the tokens again.

    A follower may go on under newer weights, whose routing is not what drew those tokens.
    """
    return not (sampling.return_routed_experts and getattr(sampling, "follow", False))


def checked(experts: Any, tokens: int) -> Any:
    """The array for a finished sample of this many tokens, its prompt included."""
    experts = np.sort(experts)
    if len(experts) != tokens - 1:
        raise RuntimeError(f"{len(experts)} rows of routed experts came for {tokens} tokens")
    if (experts[..., 1:] == experts[..., :-1]).any():  # as in memory that was never written
        raise RuntimeError("the routed experts name one expert twice for a token")
    return experts
