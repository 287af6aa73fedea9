"""An LM head's argmax through a low-bit copy of its weight."""
