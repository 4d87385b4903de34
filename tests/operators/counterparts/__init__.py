"""Each operator of PyTorch, as a user would write it with blobmath. The arguments are PyTorch's."""

from . import arithmetic, extensions, indexing, layers, losses, reductions, shapes
from .extensions import REFERENCES

COUNTERPARTS = {
    name: counterpart
    for family in (arithmetic, extensions, indexing, layers, losses, reductions, shapes)
    for names, counterpart in family.TABLE.items()
    for name in names.split()
}

__all__ = ["COUNTERPARTS", "REFERENCES"]
