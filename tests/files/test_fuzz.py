from random import Random

import pytest

from tests.support.inputs.fuzzing import PARSERS, fuzz_once


@pytest.mark.parametrize("parser", PARSERS)
def test_mutated_input_is_read_or_refused(parser):
    random = Random(1)
    for _ in range(1000):
        fuzz_once(parser, random)
