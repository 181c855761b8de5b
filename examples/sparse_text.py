"""L1-regularised logistic regression on hashed words and word pairs, in a table of ten million rows.

python examples/sparse_text.py          is a docstring's paragraph from NumPy or from Python's standard library?
python examples/sparse_text.py FILE     your own two classes, from lines of "label<TAB>text"
"""

import argparse
import ast
import itertools
import re
import sysconfig
import time
import zlib
from pathlib import Path

import numpy as np

from hotloop import kernels, optim

ROWS, FEATURES, BATCH, EPOCHS = 10**7, 128, 64, 8


def docstring_paragraphs(files):
    """Paragraphs of prose, each with the file that it is in."""
    for path in sorted(files):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
                for paragraph in (ast.get_docstring(node) or "").split("\n\n"):
                    if len(paragraph.split()) >= 12 and not re.search(">>>|---", paragraph):
                        yield " ".join(paragraph.split()), path.name


def installed_text():
    """Each text with its label and its source. Whole files are held out, since neighbours in one are much alike."""
    numpy_files = (path for path in Path(np.__file__).parent.rglob("*.py") if "tests" not in path.parts)
    folders = {"NumPy": numpy_files, "Python": Path(sysconfig.get_path("stdlib")).glob("*.py")}
    return {text: (label, source) for label, files in folders.items() for text, source in docstring_paragraphs(files)}


def hashed(texts):
    """Rows of the table (N, FEATURES), and their values: 0 for padding, and otherwise scaled to a norm of 1."""
    rows, values = np.zeros((len(texts), FEATURES), np.int64), np.zeros((len(texts), 1, FEATURES), np.float32)
    for i, text in enumerate(texts):
        words = re.findall(r"\w+", text.lower())
        features = list(dict.fromkeys(["", *words, *map(" ".join, itertools.pairwise(words))]))[:FEATURES]  # "": a bias
        rows[i, : len(features)] = [1 + zlib.crc32(feature.encode()) % (ROWS - 1) for feature in features]
        values[i, 0, : len(features)] = len(features) ** -0.5
    return rows, values


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", nargs="?", type=argparse.FileType(encoding="utf-8-sig", errors="replace"))
    if file := parser.parse_args().file:
        pairs = [line.strip().split("\t", 1) for line in file if "\t" in line.strip()]
        examples = {text: (label, text) for label, text in pairs}
    else:
        examples = installed_text()
    names, classes = np.unique([label for label, _ in examples.values()], return_inverse=True)
    held = np.array([zlib.crc32(source.encode()) % 5 == 0 for _, source in examples.values()])
    if len(names) != 2 or held.all() or not held.any():
        parser.error(f"need two labels, and enough texts to hold some out; got {len(names)} and {len(examples)}")
    (rows, values), labels = hashed(list(examples)), classes.astype(np.float32).reshape(-1, 1, 1)

    table = optim.Parameter(np.zeros((ROWS, 1), np.float32))
    opt, rng = optim.ProximalGradientDescent([table], lr=30, l1=1e-3), np.random.default_rng(0)
    start = time.perf_counter()
    for _ in range(EPOCHS):
        order = rng.permutation(np.flatnonzero(~held))
        for batch in np.split(order, range(BATCH, len(order), BATCH)):
            weights = kernels.embedding(table.data, rows[batch])
            logits = kernels.matmul(values[batch], weights)
            dlogits = kernels.loss_backward("xent", logits, labels[batch], from_logits=True).dpredictions
            dweights = kernels.matmul_backward(dlogits, values[batch], weights, needs=(False, True, False)).db
            table.grad = kernels.embedding_backward(dweights, table.data, rows[batch]).dtable
            opt.step()
    print(
        f"{' or '.join(names)}: {opt.iteration} steps on {(~held).sum():,} texts in {time.perf_counter() - start:.1f} s"
    )

    right = (kernels.matmul(values[held], kernels.embedding(table.data, rows[held])) > 0) == labels[held]
    usual = np.bincount(classes[held]).max() / held.sum()
    print(f"accuracy {right.mean():.3f} on {held.sum():,} held-out texts; the commoner label alone gets {usual:.3f}")
    seen = table.data[np.setdiff1d(rows[~held], 0)]
    print(f"exact zeros: {(seen == 0).mean():.1%} of the {len(seen):,} rows that were trained", end=", ")
    print(f"{(table.data == 0).mean():.3%} of all {ROWS:,}")


if __name__ == "__main__":
    main()
