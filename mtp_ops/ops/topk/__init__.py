"""The top-k of long rows."""
