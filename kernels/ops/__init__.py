"""The operations. Each checks its arguments, lays out its results and asks a back end for the steps."""
