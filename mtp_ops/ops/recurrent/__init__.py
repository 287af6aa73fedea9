"""These ops take a speculative step through a recurrent layer, and commit what is accepted."""
