"""A sweep's measuring, resuming and reports, and the token capture that `foredraft trace` shows."""

import contextlib
import json
from types import SimpleNamespace

import pytest
import yaml
from typer.testing import CliRunner

from foredraft.cli import sweep
from foredraft.cli.inputs.measurements import read_sweeps
from foredraft.cli.main import app
from foredraft.cluster.config import parse_config
from tests.support import language
from tests.support.browser import rendered
from tests.support.models import TRAINED, Pair
from tests.support.serving import read_trace

pytestmark = pytest.mark.engine


def test_a_sweep_resumes_checks_outputs_and_writes_what_simulate_reads(lab, tiny, tmp_path, monkeypatch):
    """Each setting gets a real engine. Only Ray is left out, which would take a minute for each."""
    started, faults = [], {"interrupt": 2, "wrong_target": 3}

    @contextlib.contextmanager
    def deploy(config):
        length = config.speculation.num_speculative_tokens
        if faults.get("interrupt") == length:
            del faults["interrupt"]
            raise KeyboardInterrupt
        started.append(length)
        pair = Pair(tiny.drafter, tiny.target) if length == faults["wrong_target"] else tiny
        with lab.engine(
            "plain" if length == "auto" else "colocated",
            pair=pair,
            speculation={"num_speculative_tokens": length},
        ) as engine:

            async def status():
                return {
                    "rehearsal": False,
                    "targets": [{"hardware": "cpu"}],
                    "alarms": ["broken"] * (length == 1),
                }

            yield (
                SimpleNamespace(stream=engine.stream, chat=engine.chat, generate=engine.ask, status=status),
                engine.run,
            )

    monkeypatch.setattr(sweep, "_deployer", lambda address: contextlib.nullcontext(deploy))
    args = {
        "model": tiny.target,
        "speculation": {"model": tiny.drafter},
        "target": {"env": {"HF_TOKEN": "hush"}},
    }
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(args))
    (prompts := tmp_path / "=<b>mine.txt").write_text("One\nTwo\nThree\n")
    words = [
        "sweep",
        tmp_path / "config.yaml",
        "-p",
        prompts,
        "-c",
        "1,2",
        "--max-tokens",
        24,
        "-o",
        tmp_path,
        "--json",
    ]

    def run(lengths):
        return CliRunner().invoke(app, [*map(str, words), "--lengths", lengths])

    assert run("1,2").exit_code == 130
    result = run("1,2")
    report = json.loads(result.stdout[result.stdout.index("{\n") :])
    assert (result.exit_code, started, "hush" in result.stdout) == (0, ["auto", 1, 2], False)
    assert [(row["n"], row["concurrency"], row["differences"]) for row in report["results"]] == [
        (n, c, 0) for n in (0, 1, 2) for c in (1, 2)
    ]
    assert [row["n"] for row in report["results"] if row["broken_drafter"]] == [1, 1]
    assert parse_config(report["config"]["applications"][0]["args"]).speculation.num_speculative_tokens != 1
    first, _ = read_sweeps(tmp_path / "sweeps.csv")
    assert (set(first.points), first.concurrency) == ({0, 1, 2}, 1)
    assert first.points[2].tokens == pytest.approx(report["results"][4]["mean_accepted_length"], abs=0.01)
    assert ",'=<b>mine," in (tmp_path / "sweeps.csv").read_text()

    result = run("1,3")
    assert result.exit_code == 1
    assert "greedy output differs from plain decoding's" in result.stderr
    body = rendered(tmp_path / "report.html")
    assert (body.count('class="plot-container'), "<b>mine" in body) == (3, False)


def test_captured_tokens_spell_the_reply_and_the_rejected_drafts(lab):
    options = {"pair": TRAINED["eagle3"], "tracing": {"capture_text": True}}
    with lab.engine("colocated", async_scheduling=True, **options) as engine:
        engine.generate(["Cab"], max_tokens=50, temperature=0)
        steps = [
            span.attributes
            for span in read_trace(engine.traces, engine.last_trace)
            if "committed" in span.attributes
        ]
    assert "Cab" + "".join(
        "".join(s["accepted_tokens"] + s["target_tokens"]) for s in steps
    ) == language.continued("Cab", 50)
    rejections = [step for step in steps[1:-1] if step["rejected_tokens"]]
    assert len(rejections) > 2
    for step in rejections:
        assert len(step["accepted_tokens"] + step["rejected_tokens"]) == step["proposed"]
        assert step["rejected_tokens"][0] != step["target_tokens"][0]
