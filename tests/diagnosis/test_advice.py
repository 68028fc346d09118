"""Advice that does not work is a bug, so each sentence is earned, followed, and seen to take the fault away."""

import re

import pytest
import torch

from safetrain.incidents import advice
from tests.diagnosis.advice_cases import CASES


def pattern(sentence):
    return ".+".join(map(re.escape, re.split(r"\{.*?\}", sentence)))


@pytest.mark.filterwarnings("ignore:std", "ignore:Error detected")
@pytest.mark.parametrize("name", CASES)
def test_following_the_advice_takes_the_fault_away(name, device):
    case = CASES[name]
    told = [f"{incident.fix} {incident.outcome}" for incident in case.run(False, device)]
    assert any(re.search(pattern(case.sentence), each) for each in told), told
    torch.manual_seed(0)
    assert case.run(True, device) == []


def test_no_advice_lacks_a_case():
    sentences = {name: sentence for name, sentence in vars(advice).items() if name.isupper()}
    followed = {case.sentence for case in CASES.values()}
    assert [name for name, sentence in sentences.items() if sentence not in followed] == []
