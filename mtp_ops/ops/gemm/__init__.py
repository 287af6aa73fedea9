"""Matrix products of a few tokens, with the norm before them and the argmax after."""
