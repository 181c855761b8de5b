"""A small character-level transformer, trained to write words backwards, and then left to finish one by itself."""

import numpy as np

from hotloop import layers as L
from hotloop import optim, training

LETTERS, LENGTH, WIDTH = "abcdefghijklmnopqrstuvwxyz", 6, 48
ALPHABET = LETTERS + "="
rng = np.random.default_rng(0)


def encoded(texts):
    return np.array([[ALPHABET.index(letter) for letter in text] for text in texts])


def block(name, source):
    """Attention and then two dense layers, each behind a norm and beside a skip connection."""
    return {
        f"{name}_norm1": (L.LayerNormalization(), source),
        f"{name}_attention": (L.SelfAttentionLayer(WIDTH, 3, causal=True, attention_dropout=0.05), f"{name}_norm1"),
        f"{name}_sum": (L.ElementWiseVertex("add"), f"{name}_attention", source),
        f"{name}_norm2": (L.LayerNormalization(), f"{name}_sum"),
        f"{name}_up": (L.DenseLayer(4 * WIDTH, activation="gelu"), f"{name}_norm2"),
        f"{name}_down": (L.DenseLayer(WIDTH), f"{name}_up"),
        name: (L.ElementWiseVertex("add"), f"{name}_down", f"{name}_sum"),
    }


vertices = {
    "letters": (L.EmbeddingSequenceLayer(len(ALPHABET), WIDTH), "text"),
    "placed": (L.PositionEmbeddingLayer(2 * LENGTH), "letters"),
    **block("first", "placed"),
    **block("second", "first"),
    "norm": (L.LayerNormalization(), "second"),
    "following": (L.RnnOutputLayer(len(ALPHABET)), "norm"),
}
net = L.ComputationGraph(vertices, inputs={"text": (None,)}, outputs="following", seed=0)

# Texts such as "garden=nedrag". Nothing predicts the first word, so only the letters after the "=" are scored.
words = ["".join(rng.choice([*LETTERS], LENGTH)) for _ in range(2500)]
texts = encoded(f"{word}={word[::-1]}" for word in words)
x, y = texts[:, :-1], texts[:, 1:]
scored = np.broadcast_to(np.arange(2 * LENGTH) >= LENGTH, y.shape)
opt = optim.Adam(net.parameters(), lr=0.003)
training.fit(net, opt, x[:2048], y[:2048], label_mask=scored[:2048], epochs=4, seed=0, verbose=2)

text = "garden="
for _ in range(LENGTH):
    text += ALPHABET[net.output(encoded([text]))[0, -1].argmax()]
print(text)
results = training.evaluate(net, x[2048:], y[2048:], label_mask=scored[2048:], metrics=["accuracy"])
print(f"test accuracy {results['accuracy']:.3f}")
