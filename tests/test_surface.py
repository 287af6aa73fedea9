import surface


def test_the_public_surface_is_as_pinned():
    """A release's lines may gain optional arguments, but may not otherwise change or go."""
    assert list(surface.lines()) == surface.PINNED.read_text().splitlines()
