"""These ops multiply a few tokens by a large weight, with the norm before it."""
