"""From a kernel's NVVM IR to code for the CPU. Only what is peculiar to the GPU is replaced."""

import ctypes
import functools
import itertools
import re
import subprocess
import tempfile
from pathlib import Path

import llvmlite.binding as llvm

TARGET = llvm.llvm_version_info, llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
_NVVM = '@"llvm.nvvm.'
_REGISTERS = {"tid.x": "thread_number", "ctaid.x": "block_number", "ntid.x": "block_size"}
_PRELUDE = """
@thread_number = external global i32
@block_number = external global i32
@block_size = external global i32
@misaligned = external global i32
@shared_memory = external global ptr
declare void @barrier(i32)
declare i32 @shuffle(i32, i32, i32)
declare void @mma(i32, i32, ptr, ptr)
declare ptr @load_matrices(i32, i32, i32)
declare void @copy_async(i32, ptr, i32)
declare void @commit_copies()
declare void @wait_for_copies(i32)
declare float @llvm.exp2.f32(float)
declare float @from_f16(i16 zeroext)
declare i32 @to_bf16x2(float, float)
declare i32 @to_f16x2(float, float)

define internal void @check_alignment(ptr %p, i32 %size) alwaysinline {
  %address = ptrtoint ptr %p to i32
  %low = urem i32 %address, %size
  %bad = icmp ne i32 %low, 0
  br i1 %bad, label %note, label %done
note:
  store volatile i32 1, ptr @misaligned
  br label %done
done:
  ret void
}

define internal {i32, i1} @butterfly(i32 %site, i32 %value, i32 %distance) alwaysinline {
  %found = call i32 @shuffle(i32 %site, i32 %value, i32 %distance)
  %result = insertvalue {i32, i1} {i32 0, i1 1}, i32 %found, 0
  ret {i32, i1} %result
}

define internal {i32, i32, i32, i32} @matrices(i32 %site, i32 %transposed, i32 %address) noinline {
  %found = call ptr @load_matrices(i32 %site, i32 %transposed, i32 %address)
  %words = load {i32, i32, i32, i32}, ptr %found
  ret {i32, i32, i32, i32} %words
}
"""
_ELEMENTS = "tf32", "bf16", "f16"  # as `fibers.c` numbers them
_SUMS = "{float, float, float, float}"


def _multiply_and_add():
    names = [("i32", f"%f{i}") for i in range(6)] + [("float", f"%c{i}") for i in range(4)]
    parameters = ", ".join(map(" ".join, names))
    lines = [f"define internal {_SUMS} @fragments(i32 %site, i32 %element, {parameters}) noinline {{"]
    lines.append("%room = alloca [10 x i32]")
    for i, (kind, name) in enumerate(names):
        lines += f"%at{i} = getelementptr i32, ptr %room, i32 {i}", f"store {kind} {name}, ptr %at{i}"
    lines += (
        "call void @mma(i32 %site, i32 %element, ptr %room, ptr %at6)",
        f"%sums = load {_SUMS}, ptr %at6",
        f"ret {_SUMS} %sums }}",
    )
    return "\n".join(lines)


def _high_product(name, bits):
    wide = f"i{2 * bits}"
    return f"""define internal i{bits} @mulhi.{name}(i{bits} %a, i{bits} %b) alwaysinline {{
        %x = zext i{bits} %a to {wide}
        %y = zext i{bits} %b to {wide}
        %product = mul {wide} %x, %y
        %high = lshr {wide} %product, {bits}
        %result = trunc {wide} %high to i{bits}
        ret i{bits} %result }}"""


def _entry(parameters):
    """The IR of a function that calls the kernel. It takes a pointer to each argument, as the driver does."""
    kinds = ["ptr" if "*" in parameter else parameter.split()[0] for parameter in parameters.split(", ")]
    lines = ["define void @entry(ptr %given) {"]
    for i, kind in enumerate(kinds):
        lines += f"%slot{i} = getelementptr ptr, ptr %given, i32 {i}", f"%place{i} = load ptr, ptr %slot{i}"
        lines.append(f"%value{i} = load {kind}, ptr %place{i}")
    arguments = ", ".join(f"{kind} %value{i}" for i, kind in enumerate(kinds))
    return "\n".join([*lines, f"call void @kernel({arguments})", "ret void }"])


def _ptx(instruction):
    """The pattern of a call of inline PTX, up to its arguments."""
    return rf'asm sideeffect "{instruction}[^"]*", "[^"]*"\s*\('


def _rewritten(text, name):
    sites = itertools.count(1)
    rules = {
        rf'^(target |!|@"llvm.used"|@"hotloop_shared"|declare .*{_NVVM}).*': "",
        r"addrspacecast \S+ x i8\] addrspace\(3\)\* .*": "load ptr, ptr @shared_memory",
        r"addrspacecast (i8\* .*) to i8 addrspace\(3\)\*": r"bitcast \1 to ptr",
        r"ptrtoint i8 addrspace\(3\)\*": "ptrtoint ptr",
        r", !prof !\d+": "",
        rf'call i32 {_NVVM}read.ptx.sreg.(\w+.x)"\(\)': lambda m: f"load i32, ptr @{_REGISTERS[m[1]]}",
        rf'call i32 {_NVVM}read.ptx.sreg.\w+.[yz]"\(\)': "add i32 poison, 0",  # grids and blocks have one axis
        rf'call (\w+) {_NVVM}mul.rn.[fd]"\(\w+ (.*), \w+ (.*)\)': r"fmul \1 \2, \3",
        rf'{_NVVM}ex2.approx.ftz.f"': "@llvm.exp2.f32",
        rf'{_NVVM}(mulhi.\w+)"': r"@\1",
        rf'{_NVVM}barrier0"\(': lambda _: f"@barrier(i32 {next(sites)}",
        rf'{_NVVM}shfl.sync.i32"\(i32 -1, i32 3, (.*), i32 31\)': lambda m: f"@butterfly(i32 {next(sites)}, {m[1]})",
        "call i(32|64) " + _ptx("mov.b") + r"(.*)\)": r"freeze \2",
        _ptx("cvt.f32.f16 "): "@from_f16(",
        _ptx(r"cvt.rn.(b?f16x2).f32 "): r"@to_\1(",
        _ptx(r"mma.sync.aligned.m16n8k\d+.row.col.f32.(\w+).\1.f32 "): (
            lambda m: f"@fragments(i32 {next(sites)}, i32 {_ELEMENTS.index(m[1])}, "
        ),
        _ptx(r"ldmatrix.sync.aligned.m8n8.x4(.trans)?.shared.b16 "): (
            lambda m: f"@matrices(i32 {next(sites)}, i32 {int(bool(m[1]))}, "
        ),
        _ptx(r'[^"]* cp.async.cg.shared.global [^"]*,16,p;'): "@copy_async(",
        _ptx("cp.async.commit_group;"): "@commit_copies(",
        _ptx(r"cp.async.wait_group (\d+);"): r"@wait_for_copies(i32 \1",
        r'^(.*>\* (%"[^"]*")), align (8|16)$': r"call void @check_alignment(ptr \2, i32 \3)\n\1, align 1",
        r'@"__nv_(\w+)"': r"@\1",
    }
    text = text.replace(f'@"{name}"', "@kernel")
    for pattern, replacement in rules.items():
        text = re.sub(pattern, replacement, text, flags=re.MULTILINE)
    assert not re.search(r".*(llvm\.nvvm|asm sideeffect).*", text), "the kernel has an instruction that is not emulated"
    (parameters,) = re.findall(r"^define void @kernel\((.*)\)", text, re.MULTILINE)
    parts = _PRELUDE, _multiply_and_add(), _high_product("ui", 32), _high_product("ull", 64), _entry(parameters)
    return "\n".join([text, *parts])


def _machine():
    target = llvm.Target.from_default_triple()
    return target.create_target_machine(*TARGET[1:], opt=1, jit=True)


def compiled(text, name):
    """The object file, for this CPU, of the kernel with this name in some NVVM IR."""
    module, machine = llvm.parse_assembly(_rewritten(text, name)), _machine()
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1))
    builder.getModulePassManager().run(module, builder)
    return machine.emit_object(module)


@functools.cache
def runtime():
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/fibers.so"
        subprocess.run(
            ["cc", "-O2", "-shared", "-fPIC", "-o", path, Path(__file__).with_name("fibers.c"), "-lm"], check=True
        )
        llvm.load_library_permanently(path)
        return ctypes.CDLL(path)


_engines = []


def loaded(code):
    """The address of an object file's entry."""
    runtime()
    _engines.append(engine := llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine()))
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine.get_function_address("entry")
