"""The place for bridges to other frameworks, each of which imports its framework lazily. There are none yet."""

__all__: list[str] = []
