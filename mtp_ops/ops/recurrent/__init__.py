"""These ops prefill a recurrent layer, take a speculative step, and commit what is accepted."""
