import numpy as np

from trtbisect.accuracy.tensors import digest_of


def test_sequences_that_differ_in_one_value_have_other_digests():
    zeros, almost = np.zeros(5000), np.zeros(5000)
    almost[2500] = 1
    assert digest_of({"x": [zeros]}) == digest_of({"x": [zeros.copy()]}) != digest_of({"x": [almost]})


def test_strings_are_known_by_their_text():
    first, same, other = (np.array([f"token {number}"], object) for number in (1, 1, 2))
    assert digest_of({"x": first}) == digest_of({"x": same}) != digest_of({"x": other})
