"""SmolLM3, in which every fourth layer has no rotary embedding."""

from mtp_ops.hf.families import Family

# Despite its name, a 1 in this list gives a layer its rotary embedding.
FAMILY = Family("smollm3", mtp_layer_settings={"no_rope_layers": [1]})
