"""The exported library through ctypes. Its structs are read from its header."""

import concurrent.futures
import ctypes
import re

import numpy as np
from support import guarded_bytes

_TYPES = {"int64_t": ctypes.c_int64, "double": ctypes.c_double}
_TASK = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)


@ctypes.CFUNCTYPE(None, ctypes.c_void_p, _TASK, ctypes.c_void_p, ctypes.c_int64)
def _parallel(pool, task, job, count):
    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda i: task(job, i), reversed(range(count))))


class Library:
    def __init__(self, folder):
        self.folder, self._code = folder, ctypes.CDLL(str(folder / "libhotloop.so"))
        self._header = re.sub(r"/\*.*?\*/", "", (folder / "hotloop.h").read_text(), flags=re.DOTALL)
        self.statuses = re.findall(r"HOTLOOP_(\w+)", re.search(r"{([^{]*)} hotloop_status", self._header)[1])

    def struct(self, name, **values):
        fields = []
        for kind, names in re.findall(r"(\w+) ([^;]+);", re.search(rf"{{([^{{]*)}} hotloop_{name};", self._header)[1]):
            fields += [
                (n, _TYPES[kind] * 3 if three else _TYPES[kind]) for n, three in re.findall(r"(\w+)(\[3])?", names)
            ]
        assert set(values) <= set(dict(fields))
        return type(name, (ctypes.Structure,), {"_fields_": fields})(**values)

    def status(self, name, *args):
        def word(arg):
            if isinstance(arg, np.ndarray):
                return ctypes.c_void_p(arg.ctypes.data)
            return ctypes.byref(arg) if isinstance(arg, ctypes.Structure) else ctypes.c_int64(arg or 0)

        return self.statuses[getattr(self._code, f"hotloop_{name}")(*map(word, args))]

    def size(self, name, *args):
        found = np.zeros(1, np.int64)
        assert self.status(name, *args, found) == "OK"
        return int(found[0])

    def context(self, options, threads):
        """The words of a context, and its workspace, which ends at a guard page."""
        workspace = guarded_bytes(self.size(f"{type(options).__name__}_workspace", options, threads))
        parallel = ctypes.cast(_parallel, ctypes.c_void_p).value
        return np.array([workspace.ctypes.data, len(workspace), threads, parallel, 0]), workspace

    def run(self, step, options, threads, *arrays):
        context, _workspace = self.context(options, threads)
        return self.status(f"{type(options).__name__}_{step}", context, options, *arrays)
