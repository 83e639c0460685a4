"""What the real compilers make of the guard. None needs a GPU."""

import os
import re
import subprocess
import sys
from pathlib import Path

import nvrtc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slurmrecover import KernelError, make_interruptible

BODY = "{ out[blockIdx.x * blockDim.x + threadIdx.x] += 1; }"
PLAIN = f'extern "C" __global__ void k(float *out) {BODY}'
ACCEPTED = {
    "plain": PLAIN,
    "no parameters": "__global__ void k() { __nanosleep(1); }",
    "void": "__global__ void k( void ) { __nanosleep(1); }",
    "bounds": f"__global__ void __launch_bounds__(256, 2) k(float *__restrict__ out) {BODY}",
    "prototype": f"__global__ void k(float *);\n__global__ void k(float *out) {BODY}",
    "scopes": f'namespace a {{ extern "C" {{ __global__ void k(float *out) {BODY} }} }}',
    "template": f"template <class T, int N = (2 > 1)> __global__ void k(T *out) {BODY}\n"
    "template __global__ void k<float>(float *);",
    "macro": f'#define KERNEL extern "C" \\\n __global__ void\nKERNEL k(float *out) {BODY}',
    "return type": f"__global__ auto k(float *out) -> void {BODY}",
    "comments": f"// __global__ void k(int) {{ this_grid()\n"
    f"/* }} */ __global__ void k(float *out // )\n) /* {{ */ {BODY}",
    "literals": '__global__ void k(char *out) { printf("} k<<<%c \\" {", \'{\'); *out = R"x()" })x"[1\'000 % 3]; }',
    "windows": f"\ufeff#define A \\\r\n 1\r\n__global__ void k(float *out)\r\n{BODY}\r\n",
    "structs": "struct alignas(8) P { float x; __device__ P(float y) : x{y} {} __device__ float f() { return x; } };\n"
    "__device__ P operator+(P a, P b) { return P(a.x + b.x); }\n__constant__ float c[2] = {1, 2};\n"
    "__global__ void k(struct P *out, P p) { *out = *out + p + P(c[0]); }",
    "shared memory": "__global__ void k(int *out) { static __shared__ int s[64]; volatile int *v = s;\n"
    "for (int i = 32; i; i /= 2) { v[threadIdx.x] += v[threadIdx.x + i]; __syncthreads(); } *out = s[0]; }",
    "atomics": "__device__ void grow(int *p) { int old = *p, seen;"
    " do { seen = old; old = atomicCAS(p, seen, 2 * seen); }"
    " while (seen != old); }\n__global__ void k(int *p, int n) { int i = 0; while (i < n) { atomicAdd(p, 1); i++; }"
    " for (int j = 0; j < n; j++) atomicAdd(p + j, 1); grow(p); }",
    "a neighbour's hazards": "__device__ int count;\n__device__ void wait() { while (atomicAdd(&count, 0) < 9); }\n"
    f"__global__ void other() {{ wait(); }}\n{PLAIN}",
    "constants": "__device__ const int t[2] = {1, 2};\n"
    "__global__ void k(int *p) { static const int u = 3; *p = t[*p] + u; }",
    "guarded by hand": '#include "slurmrecover.cuh"\n__global__ void k(float *out, unsigned *g) '
    "{ SLURMRECOVER_INTERRUPTIBLE(g); *out += 1; }",
}


def kernel_with(body, before=""):
    return f"{before}\n__global__ void k(int *p) {{ {body} }}"


REFUSED = {
    "this_grid in line 2": kernel_with("cooperative_groups::this_grid().sync();"),
    "this_grid in line 1": kernel_with("f();", "__device__ void f() { cg::this_grid().sync(); }"),
    "grid_group in line 1": kernel_with("MEET;", "#define MEET grid_group().sync()"),
    "__cluster_dims__": "__global__ void __cluster_dims__(2) k() {}",
    "barrier.cluster": kernel_with('asm volatile("barrier.cluster.arrive;");'),
    "may wait for a block": kernel_with("atomicAdd(p, 1); while (atomicAdd(p, 0) < gridDim.x);"),
    "volatile read in line 2": kernel_with("volatile int *v = p; while (*v < 9) {}"),
    "volatile read in line 1": kernel_with("f(p);", "__device__ void f(int *p) { while (*(volatile int *)p) {} }"),
    "atomic or volatile": kernel_with("int seen; do { seen = atomicOr(p, 0); } while (seen < 9);"),
    "that was skipped after a stop": kernel_with("for (;;) { int seen = __ldcv(p); if (seen) break; }"),
    "allow_locks": kernel_with("while (!peek(p));", "__device__ int peek(int *p) { return atomicAdd(p, 0); }"),
    "loops on an atomic": kernel_with("int v; do { v = atomicCAS(p, 9, 9); } while (v != 9);"),
    "split it into two": kernel_with(
        'int s = 0; while (s != 9) { asm("ld.global.acquire.gpu.b32 %0, [%1];" : "=r"(s) : "l"(p)); }'
    ),
    "variable table": kernel_with("table = p;", "__device__ const int *table;"),
    "variable count of line 1": kernel_with("count++;", "__device__ unsigned count = 0;"),
    "variable sums of line 2": kernel_with("static int sums[4]; sums[0]++;"),
    "its kernels are: a, b": "__global__ void a() {} __global__ void b() {} __device__ void k() {}",
    "must be written out": "#define MAKE(name) __global__ void name() {}\nMAKE(k)",
    "its kernels are: none": "",
    "defined in line 2 too": "#if A\n__global__ void k(int) {}\n#else\n__global__ void k() {}\n#endif",
    "'{' is never closed": "__global__ void k() {\n#if A\nif (1) {\n#else\nif (0) {\n#endif\n}}",
    "comment is never closed": PLAIN + "/*",
    "a preprocessor directive is inside": "__global__ void k(int a\n#if A\n, int b\n#endif\n) {}",
    "follow '='": "__global__ void k(int a = 1) {}",
    "follow '...'": "template <class... T> __global__ void k(T... a) {}",
    "used here without the guard": PLAIN + "\n__global__ void parent() { k<<<1, 1>>>(0); }",
    "does not begin with the guard": "__global__ void k(int *p, unsigned *g) { ++*p; SLURMRECOVER_INTERRUPTIBLE(g); }",
}


def entry_of_k(ptx):
    return re.search(r"\.entry (k|_Z1k\w*)\(.*?\n}", ptx, re.DOTALL)[0]


@pytest.mark.parametrize("name", ACCEPTED)
def test_a_rewritten_kernel_compiles_with_one_decision_for_the_block(name):
    source = make_interruptible(ACCEPTED[name], "k")

    ptx = entry_of_k(nvrtc.compile_to_ptx(source))

    before, after = ptx.split("bar.red.or.pred")
    assert before.count("ld.volatile.global") == before.count("atom.global.or") == 1
    only_thread_0 = before[: before.index("ld.volatile.global")]
    assert all(f"%tid.{axis}" in only_thread_0 for axis in "xyz") and re.search(r"@%p\d+ bra", only_thread_0)
    assert "st.global" not in before and re.search(r"@%p\d+ bra", after)
    assert make_interruptible(source, "k") == source


def test_two_kernels_share_the_header_and_lines_keep_their_numbers():
    source = make_interruptible(make_interruptible(f"{PLAIN}\n{PLAIN.replace('k(', 'j(')}\n", "k"), "j")
    assert nvrtc.compile_to_ptx(source).count("bar.red.or.pred") == 2
    with pytest.raises(nvrtc.CompileError, match=r"\(3\): error"):
        nvrtc.compile_to_ptx(source + "wrong")


@pytest.mark.parametrize("words", REFUSED)
def test_a_kernel_that_cannot_be_handled_is_refused(words):
    with pytest.raises(KernelError, match=re.escape(words)):
        make_interruptible(REFUSED[words], "k")


def test_a_grid_that_only_gives_an_index_is_accepted():
    assert "SLURMRECOVER_INTERRUPTIBLE(" in make_interruptible(kernel_with("p[cg::this_grid().thread_rank()]++;"), "k")


def test_a_lock_can_be_allowed():
    source = kernel_with("while (atomicCAS(p, 0, 1)); p[1]++; atomicExch(p, 0);")
    assert "atom.global.cas" in nvrtc.compile_to_ptx(make_interruptible(source, "k", allow_locks=True))


@settings(max_examples=400)
@given(st.data())
def test_damaged_source_is_guarded_or_refused(data):
    source = data.draw(st.sampled_from([*ACCEPTED.values(), *filter(None, REFUSED.values())]))
    at, length = data.draw(st.integers(0, len(source))), data.draw(st.integers(0, 12))
    insert = data.draw(
        st.sampled_from(["", "\n#", "\n#define ", "static", "for(", "do", "while", "operator", *";={}()<'"])
    )
    try:
        rewritten = make_interruptible(f"{source[:at]} {insert} {source[at + length :]}", "k")
    except KernelError:
        return
    assert re.search(r"\{ +SLURMRECOVER_INTERRUPTIBLE *\( *(g|slurmrecover_guard) *\)", rewritten)


TRITON = """
import triton
from counting_kernels import count_in_triton
from triton.backends.compiler import GPUTarget
signature = {"cells": "*i32", "amount": "i32", "guard": "*i32", "WIDTH": "constexpr"}
source = triton.compiler.ASTSource(count_in_triton, signature, {"WIDTH": 1024})
print(triton.compile(source, GPUTarget("cuda", 90, 32)).asm["ptx"])
"""


def test_tritons_decision_is_one_threads_and_is_broadcast(tmp_path):
    how = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path), "PYTHONPATH": str(Path(__file__).parents[1])}
    ptx = subprocess.check_output([sys.executable, "-c", TRITON], env=os.environ | how, text=True)

    accesses = re.findall(r"(@%p\d+ )?\b(ld\.global|atom\.global|st\.global|st\.shared|bar\.sync|ld\.shared)", ptx)
    guard = [("one " if only else "all ") + what for only, what in accesses[:12]]
    broadcast = ["one st.shared", "all bar.sync", "all ld.shared"]
    assert guard[:4] in ([f"one {read}.global", *broadcast] for read in ("ld", "atom"))
    assert guard[guard.index("one atom.global", 4) + 1 :][-8:].count("one st.shared") == 1
    assert not any("st.global" in each for each in guard[:8])
