"""An op's colour follows from its name alone, so it is the same in every bucket and trace."""

import zlib

# Each colour on a dark background and on a light one, with the usual ops that have it. Ops that
# run near each other have different ones.
_PALETTE = (
    ("#5aa9f0", "#1c6fc4", "q_proj qkv_proj query_key_value c_attn"),
    ("#4fd6e0", "#008b99", "k_proj sort all_gather"),
    ("#8c94ff", "#4f55cc", "v_proj route"),
    ("#ff7ac6", "#cc2f8a", "attention sample"),
    ("#f5c542", "#a87b00", "o_proj dense"),
    ("#5fcf7a", "#1e8f3e", "gate_proj gate_up_proj up_proj dense_h_to_4h c_fc"),
    ("#ff9d4d", "#d4620a", "down_proj dense_4h_to_h plan"),
    ("#c08bf0", "#8445c4", "logits lm_head combine merge"),
    ("#b5d957", "#668a00", "append shortlist dispatch"),
    ("#d9b38c", "#8a6238", "h x advance"),
    ("#2fb8a0", "#00705c", "gate router q"),
    ("#f2a7a7", "#b05a5a", "all_reduce x_put out_share"),
)
ON_DARK, ON_LIGHT, _USUAL = zip(*_PALETTE, strict=True)
COLOURS = len(_PALETTE)
_BY_NAME = {name: colour for colour, names in enumerate(_USUAL) for name in names.split()}


def op_colour(name: str) -> int:
    """From 0 up to COLOURS. Fused matmuls have the colour of the first."""
    first = name.partition("+")[0]
    return _BY_NAME.get(first, zlib.crc32(first.encode(errors="replace")) % COLOURS)
