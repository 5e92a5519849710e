"""An op's colour follows from its name alone, so it is the same in every bucket and trace."""

import zlib

# The usual ops, placed so that those which run near each other differ.
_USUAL = (
    "q_proj qkv_proj query_key_value c_attn",
    "k_proj sort all_gather",
    "v_proj route",
    "attention sample",
    "o_proj dense",
    "gate_proj gate_up_proj up_proj dense_h_to_4h c_fc",
    "down_proj dense_4h_to_h plan",
    "logits lm_head combine merge",
    "append shortlist dispatch",
    "h x advance",
    "gate router q",
    "all_reduce x_put out_share",
)
COLOURS = len(_USUAL)
_BY_NAME = {name: colour for colour, names in enumerate(_USUAL) for name in names.split()}


def op_colour(name: str) -> int:
    """From 0 up to COLOURS. Fused matmuls have the colour of the first."""
    first = name.partition("+")[0]
    return _BY_NAME.get(first, zlib.crc32(first.encode(errors="replace")) % COLOURS)
