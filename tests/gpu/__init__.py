"""The tests of the CUDA back end. docs/cuda.md tells how to run them."""
