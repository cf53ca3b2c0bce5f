"""Plain-text tables."""

from collections.abc import Sequence

from keras_kcm._core.text import printable


def format_table(header: Sequence[str], rows: Sequence[Sequence[str]], labels: int = 1) -> str:
    """Aligns the first `labels` columns to the left and the others to the right."""
    cells = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(
        "  ".join(
            cell.ljust(width) if column < labels else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in cells
    )
