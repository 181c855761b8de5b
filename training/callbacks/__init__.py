"""The base class of callbacks, the standard ones, and the checks of a user's list of them."""
