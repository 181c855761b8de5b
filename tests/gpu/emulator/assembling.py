"""What a kernel becomes on a real GPU. NVIDIA's compilers need no driver."""

import re
import subprocess
import tempfile

from cuda.bindings import nvjitlink
from cuda.pathfinder import find_nvidia_binary_utility

CAPABILITIES = (8, 0), (9, 0)


def assembled(ptx, capability):
    """The binary, and ptxas's report."""
    options = ["-arch=sm_{}{}".format(*capability), "-Xptxas=-v", "-no-cache"]
    linker = nvjitlink.create(len(options), options)
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, data := ptx.encode(), len(data), "kernel")
        nvjitlink.complete(linker)
        nvjitlink.get_info_log(linker, report := bytearray(nvjitlink.get_info_log_size(linker)))
        nvjitlink.get_linked_cubin(linker, binary := bytearray(nvjitlink.get_linked_cubin_size(linker)))
    finally:
        nvjitlink.destroy(linker)
    return bytes(binary), report.decode()


def instructions(ptx, capability):
    with tempfile.NamedTemporaryFile() as file:
        file.write(assembled(ptx, capability)[0])
        file.flush()
        return subprocess.check_output([find_nvidia_binary_utility("nvdisasm"), "-c", file.name], text=True)


def faults(ptx, capability, dtype):
    """What the PTX has that no kernel may: spills, atomics, shuffles that are not emulated, or float64 in float32."""
    (stack,) = re.findall(
        r"\d+ bytes stack frame, \d+ bytes spill stores, \d+ bytes spill loads", assembled(ptx, capability)[1]
    )
    found = [stack] * any(map(int, re.findall(r"\d+", stack)))
    found += re.findall(r"\b(?:atom|red)\.\S+", ptx)[:1]
    found += re.findall(r"\bshfl\.(?!sync\.bfly)\S+", ptx)[:1]  # the emulator takes each for a butterfly
    return found + re.findall(r"\S*\.f64\b.*", ptx)[: dtype.itemsize == 4]
