"""The base classes of layers and vertices, and how a network runs one of them."""
