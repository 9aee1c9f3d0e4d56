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
    #: For a layer's type that was upgraded: its present name, and the file's spelling of it.
    upgraded: tuple[str, str] | None = None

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

    def spelling(self, name: str) -> str:
        """How the file spells the layer type `name` here, such as "RELU" for "ReLU".

        A layer that we add borrows its neighbour's position, but keeps its own type's name.
        """
        return self.upgraded[1] if self.upgraded and self.upgraded[0] == name else name

    def origin(self, layer: str | None = None, layer_type: str | None = None) -> Origin:
        return Origin(self.file, self.line, layer, layer_type)
