"""`foredraft apply` without a cluster: reading its file, and `--print`."""

import pytest
import yaml
from ray.serve._private.deploy_utils import get_app_code_version
from ray.serve.schema import ServeDeploySchema
from typer.testing import CliRunner

from foredraft.cli.apply.printed import printed_text
from foredraft.cli.inputs.configs import read_config, read_config_file
from foredraft.cli.main import app
from foredraft.cluster.errors import DeployError
from tests.support.published import CHECKPOINTS
from tests.support.source import ROOT

REMOTE = {"model": "a/target", "placement": "disaggregated", "speculation": {"model": "a/drafter"}}
RECIPES = sorted((ROOT / "deployments/recipes").glob("*.yaml"))
RAY_SERVICE = ROOT / "infra/rayservice.yaml"


def printed(path):
    file = read_config_file(path)
    return printed_text(file, {name: file.config(name) for name in file.applications}, app=None)


@pytest.fixture
def saved(tmp_path):
    def save(content):
        path = tmp_path / "config.yaml"
        path.write_text(content if isinstance(content, str) else yaml.safe_dump(content))
        return path

    return save


def version(path):
    """What Serve compares to decide whether a config restarts an application."""
    (application,) = ServeDeploySchema.model_validate(yaml.safe_load(printed(path))).applications
    return get_app_code_version(application)


@pytest.mark.parametrize(
    "change",
    [
        {"target.max_replicas": 8},
        {"target.min_replicas": 0, "target.downscale_delay_s": 5},
        {"drafter.min_replicas": 2, "drafter.utilisation": 0.9},
        {"slo.attainment": 0.5, "slo.tpot_ms": 1},
        {"limits.drain_s": 5},
        {"tracing.sample_ratio": 0, "tracing.directory": None},
        {"speculation.model": "another/drafter", "speculation.revision": "v2"},
        {"drafter.engine_args.max_num_seqs": 4},
    ],
    ids=str,
)
def test_serve_keeps_the_replicas_between_two_printed_configs(saved, change):
    assert version(saved(REMOTE | change)) == version(saved(REMOTE))


def test_serve_restarts_for_what_a_target_loads(saved):
    assert version(saved(REMOTE | {"target.engine_args.max_num_seqs": 4})) != version(saved(REMOTE))


@pytest.mark.parametrize("path", [*RECIPES, RAY_SERVICE], ids=lambda path: path.name)
def test_a_printed_file_means_what_its_source_did_and_prints_as_itself(saved, path):
    again = saved(printed(path))
    assert read_config(again) == read_config(path).model_copy(update={"preset": None})
    assert read_config_file(saved(printed(again))).serve_config == read_config_file(again).serve_config


@pytest.mark.parametrize("args", [{}, {"model": "a/b", "speculation": False}, REMOTE | {"drafter.env.A": 1}])
def test_printed_arguments_keep_their_meaning_and_stay_on_loopback(saved, args):
    config = read_config(saved(args))
    text = printed(saved(args))
    assert read_config(saved(text)) == config
    assert yaml.safe_load(text)["http_options"] == {"host": "127.0.0.1"}


def test_printing_a_ray_service_changes_only_its_serve_config():
    def without_serve_config(text):
        documents = list(yaml.safe_load_all(text))
        (service,) = [document for document in documents if document["kind"] == "RayService"]
        del service["spec"]["serveConfigV2"]
        return documents

    assert without_serve_config(printed(RAY_SERVICE)) == without_serve_config(RAY_SERVICE.read_text())


@pytest.mark.parametrize(
    "value",
    [
        '"y"',
        "y",
        "'1e3'",
        "1e3",
        '"0o17"',
        "0644",
        "1:30",
        "1.10",
        "2027-01-02T03:04:05Z",
        '"on"',
        "on",
        "null",
    ],
)
def test_printing_passes_on_a_value_as_it_is_spelt_since_kubernetes_reads_bare_ones_otherwise(saved, value):
    text = printed(
        saved(f"""
kind: ConfigMap
data:
  beside: {value}
---
kind: RayService
spec:
  serveConfigV2: |
    applications:
    - import_path: foredraft:build
      args: {{model: org/m}}
      deployments:
      - name: Target
        ray_actor_options:
          resources:
            ours: {value}
    - name: other
      import_path: theirs:app
      args:
        theirs: {value}
""")
    )
    for key in ("beside", "ours", "theirs"):
        assert f" {key}: {value}\n" in text


@pytest.mark.parametrize("text", ["y", "N", "1e3", "-1E-3", "0o17", "09", "1", "on"])
def test_printed_text_is_quoted_if_any_reader_would_take_it_for_something_else(saved, text):
    assert f" SETTING: '{text}'\n" in printed(saved(REMOTE | {"target.env": {"SETTING": text}}))


def test_printing_keeps_a_value_text_that_its_tag_made_so(saved):
    source = "applications: [{name: !!str y, import_path: 'foredraft:build', args: {model: org/m}}]"
    assert "- name: 'y'\n" in printed(saved(source))


def test_printing_keeps_other_applications_and_the_operators_own_overrides(saved):
    other = {"name": "other", "route_prefix": "/other", "import_path": "theirs:app"}
    own = {"name": "Target", "num_replicas": 3, "health_check_period_s": 9}
    ours = {"name": "llm", "import_path": "foredraft:build", "deployments": [own]}
    ours_after, other_after = yaml.safe_load(printed(saved({"applications": [ours, other]})))["applications"]
    (target,) = [override for override in ours_after["deployments"] if override["name"] == "Target"]
    assert other_after == other
    assert own.items() <= target.items()
    assert "autoscaling_config" not in target


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("kind: RayService\nspec: {}", "spec.serveConfigV2 must be the text of a Serve config"),
        ("kind: RayService\nspec: {serveConfigV2: '['}", "spec.serveConfigV2 is not YAML"),
        ("kind: RayService\n---\nkind: RayService", "it has 2 RayServices"),
        ("kind: rayservice\n---\nkind: Secret", "found 'rayservice', 'Secret'"),
        ("model: a/b\n---\nmodel: c/d", "expected a Serve config"),
        ("applications: [{import_path: 'foredraft:build', deployments: [3]}]", "has a `name`"),
        (
            "applications: [{import_path: foredraft:build, deployments: [{name: a, user_config: {slo: 1}}]}]",
            "a `user_config` holds sections of `args`",
        ),
    ],
)
def test_a_file_that_cannot_be_read_names_the_cause(saved, content, cause):
    with pytest.raises(DeployError, match=cause):
        read_config(saved(content))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"model": "a/b"}, "no Ray cluster is running at local"),
        ({"target": {"max_replica": 2}}, "did you mean 'max_replicas'?"),
        (RAY_SERVICE.read_text(), "KubeRay deploys a RayService"),
        ({"target_capacity": 50, "applications": [{"import_path": "foredraft:build"}]}, "target_capacity"),
        ({"applications": [{"import_path": "foredraft:build", "runtime_env": 3}]}, "0.runtime_env"),
        (
            {"applications": [{"import_path": "foredraft:build", "runtime_env": {"env_vars": {"A": 1}}}]},
            "runtime_env.env_vars.A must be text; put it in quotes",
        ),
    ],
    ids=["no cluster", "a typo", "a RayService", "target_capacity", "refused by Serve", "a number"],
)
def test_what_cannot_be_applied_is_refused_with_its_cause(saved, content, cause):
    result = CliRunner().invoke(app, ["apply", str(saved(content)), "--address", "local"])
    assert result.exit_code == 1
    assert cause in result.output


@pytest.mark.parametrize("command", ["apply", "plan"])
def test_the_dashboards_url_is_refused_as_an_address(saved, command):
    result = CliRunner().invoke(app, [command, str(saved(REMOTE)), "--address", "http://127.0.0.1:1"])
    assert result.exit_code == 1
    assert "is a URL; give the address of Ray's head" in result.output


def test_printing_warns_of_a_drafter_that_it_cannot_find(saved, tmp_path):
    args = REMOTE | {"model": str(CHECKPOINTS / "target"), "speculation.model": str(tmp_path / "misspelt")}
    result = CliRunner().invoke(app, ["apply", str(saved(args)), "--print"])
    assert result.exit_code == 0
    assert "misspelt" in result.stderr
    assert "before it stops the running ones" in result.stderr
    assert yaml.safe_load(result.stdout)["applications"]
