import tempfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from rollout_spool.checkpoints.manifest import head_of, run_of
from rollout_spool.launch import host_folders
from tests.support import small_models as small
from tests.support.engines.checks import (
    assert_an_agents_turns_come_from_each,
    assert_spans_match_their_versions,
    in_bfloat16,
)
from tests.support.models import TOLERANCE, gap
from tests.support.small_models import tokenizer


def test_twenty_optimizer_steps_through_deltas_arrive_bit_for_bit(client, generate):
    model = small.tiny(4)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    kinds, pids = [], set()
    for _ in range(21):
        weights = client.publish(model, tokenizer(), run="steps", dtype="bfloat16", delta=True)
        result = generate(weights_dir=weights, max_tokens=4, ignore_eos=True)
        reference = in_bfloat16(model)
        assert result.engine_reloaded
        assert gap(result, reference) < TOLERANCE
        kinds.append(weights.kind)
        pids.add(result.provenance[0].engine_pid)
        ids = torch.tensor([result.prompt_token_ids[0] + result.completions[0][0]])
        optimizer.zero_grad()
        model(ids, labels=ids).loss.backward()
        optimizer.step()
    assert kinds == ["full"] + ["delta"] * 20
    assert gap(result, in_bfloat16(small.tiny(4))) > 5 * TOLERANCE
    assert len(pids) == 1
    mirror = Path(host_folders.path_of(tempfile.gettempdir(), "mirror", run_of(weights.path)))
    [copy] = mirror.glob("*/*/model.safetensors")
    trained = {name: tensor.bfloat16() for name, tensor in reference.state_dict().items()}
    torch.testing.assert_close(load_file(copy), trained, rtol=0, atol=0)


def test_an_agent_moves_on_to_a_delta_across_a_restart(client):
    trainers = small.tiny(4), small.tiny(4)
    trainers[1].model.norm.weight.data *= 2
    assert_an_agents_turns_come_from_each(client, trainers, "patching", TOLERANCE, delta=True)
    assert head_of(f"{client.spool}/checkpoints/patching").kind == "delta"


@pytest.mark.v2
@pytest.mark.core
def test_each_span_of_a_sample_in_flight_matches_its_own_version(engine, client, status):
    def publish(model):
        return client.publish(model, tokenizer(), run="flight")

    trainers = [small.tiny(5), small.tiny(6)]
    assert_spans_match_their_versions(engine, client, status, trainers, publish)


@pytest.mark.v2
@pytest.mark.core
def test_the_witness_gap_is_on_the_result(client, generate):
    exact = client.publish(small.tiny(5), tokenizer(), run="witness")
    rounded = client.publish(small.tiny(5), tokenizer(), run="witness", dtype="bfloat16")
    assert (
        0
        <= generate(weights_dir=exact).witness_gap
        < 1e-4
        < generate(weights_dir=rounded).witness_gap
    )
    assert generate().witness_gap is None
