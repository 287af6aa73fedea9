"""The only code that imports transformers: checkpoints, the model adapter and the decoder."""

import transformers
from packaging.version import Version

# An older one, installed for something else, would fail later and less clearly.
if Version(transformers.__version__).release < (5, 17):
    raise ImportError(f"found {transformers.__version__}")
