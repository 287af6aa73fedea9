"""These ops select the top-k of long rows."""
