"""Where the parts of a message stand in its text."""

from __future__ import annotations

from dataclasses import dataclass, field

from dragonlite.errors import Origin


@dataclass(slots=True)
class Source:
    """The position of a message or a value, and of each occurrence of the fields inside it."""

    file: str | None
    line: int | None
    children: dict[str, list[Source]] = field(default_factory=dict, repr=False)

    @classmethod
    def unknown(cls, file_name: str | None = None) -> Source:
        """The source of a message that came from no text."""
        return cls(file_name, None)

    def child(self, field: str, index: int = 0) -> Source:
        """The `index`-th occurrence of `field`; or, if the text has none, this message's line."""
        try:
            return self.children[field][index]
        except LookupError:
            return Source(self.file, self.line)

    def origin(self, layer: str | None = None, layer_type: str | None = None) -> Origin:
        return Origin(self.file, self.line, layer, layer_type)
