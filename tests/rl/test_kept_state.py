from tests.inference.helpers import count_fed_tokens
from tests.rl.helpers import Coin, played, sampler_of


def test_with_cpu_memory_no_token_of_a_waiting_rollout_is_computed_twice(cold_start):
    fed, sequences = [], []
    for settings in ({}, {"cache_tokens": 96}, {"cache_tokens": 96, "host_cache_gib": 0.1}):
        sampler = sampler_of(cold_start, **settings)
        counts = count_fed_tokens(sampler.model)
        members = played(sampler, Coin(turns=2), size=2).members
        fed.append(sum(counts))
        sequences.append([member.segments[0].sequence.ids for member in members])
    roomy, tight, parked = fed
    assert sequences[0] == sequences[1] == sequences[2]
    assert roomy <= parked <= roomy + 2 < tight  # A preempted sequence feeds its last token as a prompt.
