"""Joins what the ranks of an engine hold apart."""

from typing import Any, TypeVar

import torch
from vllm.distributed import GroupCoordinator

_T = TypeVar("_T")


def gather(share: _T, group: GroupCoordinator) -> list[_T]:
    """Every rank of the group must call this."""
    shares: list[Any] = [share] * group.world_size
    if group.world_size > 1:
        torch.distributed.all_gather_object(shares, share, group=group.cpu_group)
    return shares
