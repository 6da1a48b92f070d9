"""Whether this process runs a notebook's cells."""

import sys


def in_notebook() -> bool:
    """Tell whether this is a Jupyter kernel, which is also what Colab, Kaggle and VS Code run."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")
