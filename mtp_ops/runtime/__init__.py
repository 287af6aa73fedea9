"""What every op stands on: registration, checks, the extension, graphs and torch's private APIs."""
