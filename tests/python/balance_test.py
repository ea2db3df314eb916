"""Fitting a key balance, and the noise that it saves."""

import numpy as np
import pytest

import kvfold

FORMAT, DIM = "turboquant_4bit_nc", 64
# The root of the 4-bit codebook's mean squared error on unit Gaussians.
CODEBOOK_ERROR = 0.0095**0.5


def samples(seed, tokens=256):
    random = np.random.default_rng(seed)
    return (random.standard_normal((tokens, heads, DIM), np.float32) for heads in (2, 6))


def test_noise_on_gaussians_is_the_codebooks_error():
    k, q = samples(0)
    assert kvfold.logit_noise(FORMAT, k, q) == pytest.approx(CODEBOOK_ERROR, rel=0.05)
    assert kvfold.logit_noise(FORMAT, k, q, scale=1) == pytest.approx(8 * CODEBOOK_ERROR, rel=0.05)


def test_the_worst_head_counts():
    k, q = samples(0)
    q[:, 3:] *= 10
    assert kvfold.logit_noise(FORMAT, k, q) == pytest.approx(10 * CODEBOOK_ERROR, rel=0.05)


@pytest.mark.parametrize("distortion", ["offset", "large key channels", "large query channels"])
def test_a_balance_undoes_a_distortion_on_unseen_tokens(distortion):
    def distorted(seed):
        k, q = samples(seed)
        if distortion == "offset":
            return k + np.float32(900 / DIM**0.5), q
        stretch = np.where(np.arange(DIM) < 4, 20, 1).astype(np.float32)
        return (k * stretch, q / stretch) if "key" in distortion else (k / stretch, q * stretch)

    balance = kvfold.fit_key_balance(*distorted(0))
    assert kvfold.logit_noise(FORMAT, *distorted(1)) > 4 * CODEBOOK_ERROR
    assert kvfold.logit_noise(FORMAT, *distorted(1), balance) < 1.2 * CODEBOOK_ERROR


def test_one_query_fits_a_balance_that_does_little_harm():
    k, q = samples(0)
    balance = kvfold.fit_key_balance(k, q[:1, :2])
    assert kvfold.logit_noise(FORMAT, *samples(1), balance) < 1.1 * CODEBOOK_ERROR


def test_constant_samples_fit_a_usable_balance():
    k = np.ones((1, 2, DIM), np.float16)
    offset, gain = kvfold.fit_key_balance(k, 0 * k)
    assert (offset == 1).all()
    assert 0.5 < gain.min() == gain.max() < 2


def test_bad_samples_are_named():
    k, q = samples(0)
    with pytest.raises(ValueError, match=r"^q: has 5 heads"):
        kvfold.fit_key_balance(k, q[:, :5])
    with pytest.raises(ValueError, match=r"^k: .*tokens"):
        kvfold.logit_noise(FORMAT, k[:0], q)
    k[3, 1, 2] = np.inf
    with pytest.raises(ValueError, match=r"^k: holds a NaN or an infinity"):
        kvfold.fit_key_balance(k, q)
