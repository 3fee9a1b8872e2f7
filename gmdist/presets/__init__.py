"""The shipped specs. The first line of each says what it is."""

from pathlib import Path


def presets() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"))}
