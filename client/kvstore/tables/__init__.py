"""Embedding tables that live on the servers, built on the store's public API."""

from kvstore.tables.collection import EmbeddingBagCollection
from kvstore.tables.modules import Embedding, EmbeddingBag
from kvstore.tables.optimizer import TableOptimizer

__all__ = ["Embedding", "EmbeddingBag", "EmbeddingBagCollection", "TableOptimizer"]
