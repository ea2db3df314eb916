"""Runs a function on each rank of a group of forked processes."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel

_job = None


def join_group(config, rank, folder):
    parallel = config.parallel_config
    ranks = parallel.tensor_parallel_size
    with set_current_vllm_config(config):
        init_distributed_environment(ranks, rank, f"file://{folder}/store", rank, "gloo")
        initialize_model_parallel(
            ranks, decode_context_model_parallel_size=parallel.decode_context_parallel_size
        )


def _as_rank(rank):
    function, config, folder = _job
    torch.set_num_threads(1)
    os.environ["VLLM_DIST_IDENT"] = f"{os.getppid()}-{folder.name}"
    join_group(config, rank, folder)
    result = function(rank)
    torch.distributed.barrier()
    return result


def on_each_rank(function, config, folder):
    """Forking spares each rank the import of vLLM. Results must pickle."""
    global _job
    _job = (function, config, folder)
    ranks = config.parallel_config.tensor_parallel_size
    with ProcessPoolExecutor(ranks, multiprocessing.get_context("fork")) as pool:
        return list(pool.map(_as_rank, range(ranks), timeout=120))
