"""Which cell a file's name stands for."""

from typing import Any


def by_filename(shell: Any) -> dict[str, int]:
    """It stays up to date. IPython 7 keeps no such table, so there it has only the cells from now on."""
    compiler = shell.compile
    if not hasattr(compiler, "_filename_map"):
        cache, compiler._filename_map = compiler.cache, {}

        def cache_and_note(transformed_code: str, number: int = 0, raw_code: str | None = None) -> Any:
            filename = cache(transformed_code, number, raw_code)
            compiler._filename_map[filename] = number
            return filename

        compiler.cache = cache_and_note
    numbers: dict[str, int] = compiler._filename_map
    return numbers
