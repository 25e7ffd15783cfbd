"""Write token shards as llm.c does."""

import numpy as np


def write_shard(path, tokens, *, token_count=None, magic=20240520, version=1):
    """Write a shard. A `token_count` above `len(tokens)` extends it sparsely with zero tokens."""
    header = np.zeros(256, "<i4")
    header[:3] = magic, version, token_count or len(tokens)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(header.tobytes() + np.asarray(tokens, "<u2").tobytes())
        file.truncate(1024 + 2 * int(header[2]))
    return path
