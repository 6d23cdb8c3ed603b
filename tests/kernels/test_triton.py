"""What can be checked of the Triton engine with no GPU."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from affinet.invariants.tables import TABLES
from affinet.kernels import operator
from affinet.kernels.dispatch import Derivatives, mix_invariants
from affinet.kernels.operator import steer
from affinet.kernels.triton import engine
from affinet.nn import InvarLayer

needs_triton = pytest.mark.skipif(find_spec("triton") is None, reason="Triton is not installed")
needs_compiler = pytest.mark.skipif(
    os.environ.get("TRITON_INTERPRET") == "1", reason="Triton is interpreting"
)


def python(*arguments, **environment):
    done = subprocess.run(
        [sys.executable, *arguments], env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@needs_triton
def test_the_kernels_match_the_reference_in_the_interpreter():
    parity = Path(__file__).with_name("test_triton_parity.py")
    report = python("-m", "pytest", "-q", "-p", "no:cacheprovider", parity, TRITON_INTERPRET="1")
    assert " passed" in report


def compile_for_sm90(kernel, arguments):
    import triton
    from triton.backends.compiler import GPUTarget

    pointers = {torch.float32: "*fp32", torch.bfloat16: "*bf16"}
    signature, constants, aligned = {}, {}, {}
    for at, (parameter, value) in enumerate(zip(kernel.params, arguments, strict=True)):
        if parameter.is_constexpr or value is None:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
        elif isinstance(value, torch.Tensor):
            signature[parameter.name] = pointers[value.dtype]
            aligned[(at,)] = [["tt.divisibility", 16]]
        else:
            signature[parameter.name] = "i32"
    source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
    return triton.compile(source, GPUTarget("cuda", 90, 32), engine._options(arguments))


@needs_triton
@needs_compiler
def test_every_kernel_compiles_for_a_gpu(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    compiled = []
    monkeypatch.setattr(
        engine,
        "launch",
        lambda kernel, _, *given: compiled.append(compile_for_sm90(kernel, given)),
    )
    monkeypatch.setattr(engine, "precision_for", lambda _: "tf32")
    monkeypatch.setattr(engine, "refusal", lambda *_: None)
    x = torch.zeros(1, 16, 4, 4, dtype=torch.bfloat16, requires_grad=True)
    weights = (torch.zeros(16, 93), torch.zeros(16), torch.zeros(16, 16), torch.zeros(16))
    operator.mix(x, *weights, "affine", 0.85, "replicate", "triton")[0].sum().backward()
    pairs = torch.zeros(1, 6, 2, 2, requires_grad=True)
    steer(pairs, torch.zeros(1, 4, 2, 2), [2, 2], "triton").sum().backward()
    assert len(compiled) == 8
    layer = InvarLayer(16, 16, "scale", stencils="published", backend="triton")
    layer(torch.zeros(1, 16, 4, 4, requires_grad=True)).sum().backward()
    names = {kernel.name for kernel in compiled}
    assert names >= {"derivative", "unchain"}
    for kernel in compiled:
        assert kernel.asm["cubin"]
        # Every CUDA device has this much.
        assert kernel.metadata.shared <= 48 * 1024


@needs_triton
@needs_compiler
def test_a_cpu_tensor_is_refused_by_name():
    derivatives = Derivatives(backend="triton")
    with pytest.raises(RuntimeError, match="need a CUDA tensor, and the input is on cpu"):
        mix_invariants(torch.zeros(1, 1, 4, 4), TABLES["affine"], derivatives, torch.zeros(2, 3))


def test_weights_of_the_wrong_width_are_refused_before_any_launch():
    arguments = (torch.zeros(1, 2, 4, 4), torch.zeros(4, 8), torch.zeros(4), None, None)
    with pytest.raises(ValueError, match=r"2 channels give 9 affine invariants.*\(4, 8\)"):
        operator.mix(*arguments, "affine", 0.85, "replicate", "triton")


def test_without_triton_the_engine_imports_and_says_what_is_missing():
    script = (
        "import sys; sys.modules['triton'] = None;"
        "from affinet.kernels.triton.engine import refusal; print(refusal('cuda'))"
    )
    assert "Triton is not installed" in python("-c", script)
