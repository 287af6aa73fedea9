"""These ops attend over a KV cache and compact it."""
