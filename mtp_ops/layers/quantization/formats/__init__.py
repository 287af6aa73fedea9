"""Each file here has one format, and names its class ``FORMAT``."""
