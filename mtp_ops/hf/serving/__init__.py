"""transformers' OpenAI-compatible server, with the decoder in place of its model process."""

import transformers
from packaging.version import Version

# The handlers' interface to their model is private, and was another one in 5.17.
if Version(transformers.__version__).release < (5, 26):
    raise ImportError(f"serving needs transformers 5.26 or later, not {transformers.__version__}")
