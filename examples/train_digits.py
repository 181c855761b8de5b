"""Train a small convolutional network on scikit-learn's digits, with the public API alone."""

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from hotloop import layers as L
from hotloop import optim, training

digits = load_digits()
x, x_test, y, y_test = train_test_split(digits.images[:, None] / 16, digits.target, random_state=0)

net = L.MultiLayerNetwork(
    [
        L.ConvolutionLayer(32, kernel_size=3, padding=1),
        L.BatchNormalization(),
        L.ActivationLayer("relu"),
        L.SubsamplingLayer("max", kernel_size=2, stride=2),
        L.DenseLayer(128, activation="relu"),
        L.OutputLayer(10, activation="softmax", loss="mcxent"),
    ],
    input_shape=(1, 8, 8),
    seed=0,
)
opt = optim.Adam(net.parameters(), lr=1e-3)
training.fit(net, opt, x, y, batch_size=64, epochs=10, validation_data=(x_test, y_test), metrics=["accuracy"], seed=0)

print("predicted", training.predict(net, x_test[:12]).argmax(axis=1))
print("true     ", y_test[:12])
