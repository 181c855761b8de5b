"""A classifier of digits, trained by all ranks together: mpiexec -n 2 python examples/data_parallel.py"""

from sklearn.datasets import load_digits

from hotloop import layers as L
from hotloop import optim, training


class Report(training.Callback):
    def on_train_end(self, logs):
        if self.rank == 0:
            print(f"best held-out accuracy {max(self.model.history.history['val_accuracy']):.3f}")


x, y = load_digits(return_X_y=True)
net = L.MultiLayerNetwork([L.DenseLayer(128, activation="relu"), L.OutputLayer(10)], input_shape=(64,), seed=0)
training.fit(
    net,
    optim.Adam(net.parameters(), lr=3e-3),
    x / 16,
    y,
    batch_size=64,
    epochs=30,
    validation_split=0.2,
    metrics=["accuracy"],
    callbacks=[training.EarlyStopping(patience=3, restore_best_weights=True), Report()],
    comm="world",
)
