"""`foredraft train` as an operator runs it, and what its drafter is good for."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
import yaml

from foredraft.engine.plugins import cpu_environment
from tests.support import language
from tests.support.learning import prompts
from tests.support.models import TRAINED
from tests.support.serving import BIN, wait_for

pytestmark = [pytest.mark.engine, pytest.mark.alone]

ENGINE = {"kv_cache_memory_bytes": "16M", "max_model_len": 128}
# Stock vLLM, with none of Foredraft's classes but the platform that lets it run without a GPU.
STOCK_VLLM = """
import json, sys
from vllm import LLM, SamplingParams

drafting = {"method": "eagle3", "model": sys.argv[2], "num_speculative_tokens": 3}
llm = LLM(sys.argv[1], speculative_config=drafting, enforce_eager=True,
          kv_cache_memory_bytes=16 << 20, max_model_len=128, disable_log_stats=False)
outputs = llm.generate(sys.argv[3:], SamplingParams(temperature=0, max_tokens=40))
counts = {metric.name: getattr(metric, "value", None) for metric in llm.get_metrics()}
length = 1 + counts["vllm:spec_decode_num_accepted_tokens"] / counts["vllm:spec_decode_num_drafts"]
print("RESULT", json.dumps([[output.outputs[0].text for output in outputs], length]))
"""


@pytest.fixture
def folder(tmp_path):
    """It has a target whose chats are plain text of its language, and prompts, of which one is too long."""
    target = shutil.copytree(TRAINED["eagle3"].target, tmp_path / "target")
    (target / "chat_template.jinja").write_text("{{ messages[0].content }}")
    (tmp_path / "prompts.txt").write_text("\n".join([*prompts("D", 150), "D" * 200]))
    write_config(tmp_path)
    return tmp_path


def write_config(folder, **sections):
    config = {"model": "target", "hardware": "cpu", "target": {"engine_args": ENGINE}, **sections}
    (folder / "config.yaml").write_text(yaml.safe_dump(config))


def train_command(*options):
    fixed = ["config.yaml", "--prompts", "prompts.txt", "--out", "drafter", "--temperature", "0", "--json"]
    return [BIN / "foredraft", "train", *fixed, *options]


def run(folder, command, **options):
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=600, **options)


def test_it_resumes_after_an_interruption_and_stock_vllm_drafts_as_well_as_it_said(folder):
    command = train_command("--max-tokens", "40", "--epochs", "20")
    log = folder / "first.log"
    with log.open("w") as output:
        first = subprocess.Popen(
            command,
            cwd=folder,
            stderr=output,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
        )
        wait_for(lambda: "Training: " in log.read_text() or first.poll(), 300, "training to begin")
        first.send_signal(signal.SIGINT)
        assert first.wait(60) == 130, log.read_text()
    assert not (folder / "drafter" / "config.json").exists()

    changed = run(folder, train_command("--max-tokens", "41"))
    assert "it holds an unfinished run with --max-tokens 40" in changed.stderr
    resumed = run(folder, command)
    assert resumed.returncode == 0, resumed.stderr
    assert "Answering" not in resumed.stderr
    result = json.loads(resumed.stdout)
    assert (result["answered_prompts"], result["refused_prompts"]) == (150, 1)
    assert sorted(path.name for path in (folder / "drafter").iterdir()) == [
        "config.json",
        "model.safetensors",
    ]
    assert "is not empty" in run(folder, command).stderr

    write_config(folder, speculation={"method": "eagle3", "model": "drafter"})
    checked = run(folder, [BIN / "foredraft", "check", "config.yaml"])
    assert checked.returncode == 0, checked.stdout
    unseen = prompts("D", 16, seed="unseen")
    variables = os.environ | cpu_environment(1) | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    stock = run(folder, [sys.executable, "-c", STOCK_VLLM, "target", "drafter", *unseen], env=variables)
    assert "RESULT" in stock.stdout, stock.stderr
    texts, length = json.loads(stock.stdout.partition("RESULT")[2].splitlines()[0])
    assert texts == [language.continued(prompt, 40)[len(prompt) :] for prompt in unseen]
    assert length > 3
    assert length == pytest.approx(result["held_out"]["mean_accepted_length"], abs=0.4)


@pytest.mark.long
def test_two_workers_go_on_from_the_configs_drafter(folder):
    speculation = {"method": "eagle3", "model": TRAINED["eagle3"].drafter}
    write_config(folder, speculation=speculation, learning={"directory": "unused", "trainer": {"workers": 2}})
    finished = run(folder, train_command("--max-tokens", "40", "--epochs", "40"))
    assert finished.returncode == 0, finished.stderr
    result = json.loads(finished.stdout)
    assert result["held_out_before"]["mean_accepted_length"] < 1.6
    assert result["held_out"]["mean_accepted_length"] > 2.5
