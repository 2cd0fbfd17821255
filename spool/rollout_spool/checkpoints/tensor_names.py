"""The names of tensors that trainer and worker both look for, and how messages list them."""

import re
from collections.abc import Iterable

EMBEDDING = re.compile(r"(^|\.)(embed_tokens|wte|word_embeddings)\.weight$")
HEAD = "lm_head.weight"


def some_tensors(names: Iterable[str]) -> str:
    names = sorted(names)
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return f"the tensor{'s' * (len(names) > 1)} {', '.join(names[:3])}{more}"
