"""The debug mode of a user's kernel, which checks each access to memory and allows `print`."""
