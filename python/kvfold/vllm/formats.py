"""vLLM's names of cache types, as kvfold's formats."""

# These have the same names in kvfold.
PRESETS = ("turboquant_3bit_nc", "turboquant_k3v4_nc", "turboquant_4bit_nc", "turboquant_k8v4")
FP8 = ("fp8", "fp8_e4m3", "fp8_e5m2")
PLAIN = {"float16": "f16", "bfloat16": "bf16"}
ALL = (*PLAIN, *FP8, *PRESETS)

_MORE_KEY_BITS = {
    "turboquant_3bit_nc": "turboquant_4bit_nc",
    "turboquant_k3v4_nc": "turboquant_4bit_nc",
    "turboquant_4bit_nc": "turboquant_k8v4",
}


def is_preset(cache_dtype: str | None) -> bool:
    return cache_dtype in PRESETS


def format_of(cache_dtype: str) -> str:
    return PLAIN.get(cache_dtype, cache_dtype)


def wider(cache_dtype: str, plain_dtype: str) -> list[str]:
    """A cache type, and then those with ever more bits for keys."""
    if cache_dtype in PLAIN:
        return [cache_dtype]
    return [cache_dtype, *wider(_MORE_KEY_BITS.get(cache_dtype, plain_dtype), plain_dtype)]
