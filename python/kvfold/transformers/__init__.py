"""A compressed KV cache for Hugging Face transformers.

Importing this registers `attn_implementation="kvfold"`.
"""

from transformers import AttentionInterface, AttentionMaskInterface

from kvfold.transformers._attention import attention
from kvfold.transformers._cache import KvfoldCache
from kvfold.transformers._mask import describe_mask

AttentionInterface.register("kvfold", attention)
AttentionMaskInterface.register("kvfold", describe_mask)

__all__ = ["KvfoldCache"]
