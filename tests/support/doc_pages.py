"""The pages in docs/, and what their signatures are compared with."""

import inspect
import re

from repository import ROOT

PAGES = sorted(ROOT.glob("docs/*.md"))
FENCE = re.compile(r"^ *```(\w*)[^\n]*\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)


def parameters(function):
    """The name, kind and default of each. Those of an op come from its schema."""
    if not hasattr(function, "overloads"):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]
    kinds = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
    empty = inspect.Parameter.empty
    return [
        (a.name, kinds[a.kwarg_only], a.default_value if a.has_default_value() else empty)
        for a in function.default._schema.arguments
    ]
