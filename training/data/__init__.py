"""From a user's arrays, tables and iterables to checked batches, in the order of a pass."""
