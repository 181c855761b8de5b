"""The two kinds of network: how they are built from layers, how they take data in, and how they run."""
