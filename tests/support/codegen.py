"""A stand-in for Inductor's code generation, which is most of the cost of a test of a rewrite.

Dynamo, AOTAutograd and all of Inductor's graph passes, ours among them, still run. The graph that
they leave is then run op by op.
"""

import contextlib
import functools
from unittest import mock

import torch
from torch._functorch import config as functorch_config
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor import compile_fx
from torch._inductor.virtualized import V


def _run_passes(module, examples, *, is_inference=False, **_):
    compile_fx.view_to_reshape(module)
    with torch.no_grad():
        fake_mode = compile_fx.fake_tensor_prop(module, examples)
    with V.set_fake_mode(fake_mode):
        compile_fx._recursive_post_grad_passes(module, is_inference=is_inference)
    return make_boxed_func(module.forward)


_STAND_IN = functools.partial(compile_fx.compile_fx, inner_compile=_run_passes)


@contextlib.contextmanager
def skipped():
    with (
        mock.patch.object(compile_fx, "compile_fx", _STAND_IN),
        functorch_config.patch(enable_autograd_cache=False),  # it holds only generated code
    ):
        yield


def is_skipped():
    return compile_fx.compile_fx is _STAND_IN
