"""The distribution of randomly initialised neural networks, and its distance from the wide limits."""

import lazy_loader

__version__ = "0.3.0"

# The public names are listed in __init__.pyi. Each is loaded on first use, so that `import gmdist` costs nothing.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
