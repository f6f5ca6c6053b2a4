"""A sweep's measuring, resuming and reports, and the token capture that `foredraft trace` shows."""

import contextlib
import json
from statistics import fmean
from types import SimpleNamespace

import pytest
import yaml
from typer.testing import CliRunner

from foredraft.cli import sweep
from foredraft.cli.inputs.measurements import read_sweeps
from foredraft.cli.main import app
from foredraft.cli.sweep.deploying import Deployed
from foredraft.cluster.config import parse_config
from tests.support import language
from tests.support.browser import rendered
from tests.support.models import TRAINED, Pair
from tests.support.released import FIRST_RELEASE
from tests.support.serving import read_trace

pytestmark = pytest.mark.engine

# The proposal length at which the stand-in for Ray stages each fault.
BROKEN_DRAFTER = 1
INTERRUPTED_ONCE = 2
WRONG_TARGET = 3

HOSTILE_NAME = "=<b>mine"  # a formula to a spreadsheet, and a tag to a browser


class StandInForRay:
    """Deploys each setting on a real engine. Only Ray is left out, which would take a minute for each."""

    def __init__(self, lab, tiny):
        self.started = []  # proposal lengths; plain decoding leaves it at `auto`
        self._lab = lab
        self._tiny = tiny
        self._has_interrupted = False

    @contextlib.contextmanager
    def deploy(self, config):
        length = config.speculation.num_speculative_tokens
        if length == INTERRUPTED_ONCE and not self._has_interrupted:
            self._has_interrupted = True
            raise KeyboardInterrupt
        self.started.append(length)

        async def status():
            stored = json.loads((FIRST_RELEASE / "status.json").read_text())
            stored["targets"][0]["alarm"] = "broken" if length == BROKEN_DRAFTER else None
            return stored | {"alarms": ["an alarm that is not about the drafter"]}

        pair = Pair(self._tiny.drafter, self._tiny.target) if length == WRONG_TARGET else self._tiny
        placement = "plain" if length == "auto" else "colocated"
        with self._lab.engine(placement, pair=pair, speculation={"num_speculative_tokens": length}) as engine:
            client = SimpleNamespace(
                stream=engine.stream, chat=engine.chat, generate=engine.ask, status=status
            )
            yield Deployed(client, runner=SimpleNamespace(run=engine.run))


def test_a_sweep_resumes_checks_outputs_and_writes_what_simulate_reads(lab, tiny, tmp_path, monkeypatch):
    """One test, because each run goes on from the results of the last."""
    from transformers import AutoTokenizer

    stand_in = StandInForRay(lab, tiny)
    monkeypatch.setattr(sweep, "ray_deployer", lambda address: contextlib.nullcontext(stand_in.deploy))
    config = tmp_path / "config.yaml"
    args = {
        "model": tiny.target,
        "speculation": {"model": tiny.drafter},
        "target": {"env": {"HF_TOKEN": "hush"}},
    }
    config.write_text(yaml.safe_dump(args))
    prompts = tmp_path / f"{HOSTILE_NAME}.txt"
    prompts.write_text("One\nTwo\nThree\n")

    def run_sweep(lengths):
        options = [f"--prompts={prompts}", f"--lengths={lengths}", f"--output={tmp_path}"]
        return CliRunner().invoke(app, ["sweep", str(config), *options, "-c1,2", "--max-tokens=24", "--json"])

    interrupted = run_sweep("1,2")
    assert interrupted.exit_code == 130

    resumed = run_sweep("1,2")
    assert resumed.exit_code == 0
    assert stand_in.started == ["auto", 1, 2, "auto"]
    assert run_sweep("1,2").exit_code == 0
    assert len(stand_in.started) == 4  # nothing was missing
    assert "hush" not in resumed.stdout
    report = json.loads(resumed.stdout[resumed.stdout.index("{\n") :])  # after what the engines printed
    rows = report["results"]
    assert [(row["n"], row["concurrency"]) for row in rows] == [
        (0, 1),
        (0, 2),
        (1, 1),
        (1, 2),
        (2, 1),
        (2, 2),
    ]
    assert not any(row["differences"] for row in rows)
    assert [row["n"] for row in rows if row["broken_drafter"]] == [BROKEN_DRAFTER, BROKEN_DRAFTER]
    recommended = parse_config(report["config"]["applications"][0]["args"])
    assert recommended.speculation.num_speculative_tokens != BROKEN_DRAFTER

    for row in rows:
        assert row["tok_s_low"] < row["tok_s"] < row["tok_s_high"]
        assert (row["gpus"], row["placement"], row["output_tokens"]) == (0, "colocated", 24)
    for row in rows[2:]:
        assert row["speed_up_low"] < row["tok_s"] / row["baseline_tok_s"] < row["speed_up_high"]
    tokenizer = AutoTokenizer.from_pretrained(tiny.target)
    chats = [[{"role": "user", "content": word}] for word in ("One", "Two", "Three")]
    templated = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    assert {row["prompt_tokens"] for row in rows} == {round(fmean(map(len, templated)), 1)}

    alone, _ = read_sweeps(tmp_path / "sweeps.csv")
    assert alone.concurrency == 1
    assert set(alone.points) == {0, 1, 2}
    assert alone.points[2].tokens == pytest.approx(rows[4]["mean_accepted_length"], abs=0.01)
    assert f",'{HOSTILE_NAME}," in (tmp_path / "sweeps.csv").read_text()

    with_wrong_target = run_sweep(f"1,{WRONG_TARGET}")
    assert with_wrong_target.exit_code == 1
    assert "greedy output differs from plain decoding's" in with_wrong_target.stderr
    assert stand_in.started[4:] == [WRONG_TARGET, "auto"]
    page = rendered(tmp_path / "report.html")
    assert page.count('class="plot-container') == 3
    assert page.count('class="yerror"') == 4  # two lengths, at two concurrencies
    assert "<b>mine" not in page


def test_captured_tokens_spell_the_reply_and_the_rejected_drafts(lab):
    options = {"pair": TRAINED["eagle3"], "tracing": {"capture_text": True}}
    with lab.engine("colocated", async_scheduling=True, **options) as engine:
        engine.generate(["Cab"], max_tokens=50, temperature=0)
        spans = read_trace(engine.traces, engine.last_trace)
    steps = [span.attributes for span in spans if "committed" in span.attributes]

    text = "Cab"
    for step in steps:
        text += "".join(step["accepted_tokens"] + step["target_tokens"])
    assert text == language.continued("Cab", 50)

    rejections = [step for step in steps[1:-1] if step["rejected_tokens"]]
    assert len(rejections) > 2
    for step in rejections:
        assert len(step["accepted_tokens"] + step["rejected_tokens"]) == step["proposed"]
        assert step["rejected_tokens"][0] != step["target_tokens"][0]
