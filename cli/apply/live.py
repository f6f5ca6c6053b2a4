"""`foredraft apply` on a running cluster: plan every application of the file, and then change each."""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

from ray import serve
from ray.exceptions import RayActorError
from ray.serve.exceptions import RayServeException
from ray.serve.schema import ServeApplicationSchema, ServeDeploySchema

from foredraft.cli.apply.report import describe_plan
from foredraft.cli.apply.schema import serve_schema
from foredraft.cli.inputs.configs import DEFAULT_APP_NAME, ConfigFile
from foredraft.cli.output.terminal import out, printable
from foredraft.cluster.config import Config
from foredraft.cluster.errors import DeployError
from foredraft.cluster.placement.hardware import Node
from foredraft.deployments import ray_internals
from foredraft.deployments.changing.building import WantedApplication
from foredraft.deployments.changing.doors import plan_door
from foredraft.deployments.changing.planning import ChangePlan, plan_change
from foredraft.deployments.changing.routes import find_route_changers
from foredraft.deployments.changing.running import (
    foredraft_applications,
    read_application,
    read_instance,
)
from foredraft.deployments.changing.several import apply_plans
from foredraft.deployments.connecting import join_cluster
from foredraft.deployments.startup.nodes import running_cluster

_USE_PRINT = "deploy the output of `foredraft apply --print` instead"


def apply_file(
    file: ConfigFile,
    configs: Mapping[str, Config],
    doors: Sequence[str],
    app: str | None,
    *,
    address: str,
    dry_run: bool,
    patience_seconds: float,
) -> None:
    """Apply these applications, and then these doors. None is changed unless all pass their checks."""
    schema = serve_schema(file)
    _refuse_what_only_a_config_can_do(file, schema, [*configs, *doors])
    with _connect(address), _losing_serve_explained():
        nodes = running_cluster() or []
        if file.is_arguments_alone:
            plans = [_plan_arguments(configs[DEFAULT_APP_NAME], app, nodes)]
        else:
            plans = [_plan_entry(configs[entry.name], entry, nodes) for entry in _entries(schema, configs)]
            plans += [
                plan_door(file.door_config(entry.name), entry, nodes, plans)
                for entry in _entries(schema, doors)
            ]
        route_changers = find_route_changers(plans)

        for plan in plans:
            for line in describe_plan(plan):
                _say(line)
        if app is None:
            _say_what_is_left_alone(file, schema)
        if dry_run:
            return

        _start_serve(file, schema)
        apply_plans(plans, route_changers, patience_seconds, _say)


def _say(text: str) -> None:
    out.print(printable(text), soft_wrap=True)


def _refuse_what_only_a_config_can_do(
    file: ConfigFile, schema: ServeDeploySchema, names: Collection[str]
) -> None:
    if file.manifests:
        raise DeployError(f"{file.path}: KubeRay deploys a RayService, and would undo this; {_USE_PRINT}")
    if schema.target_capacity is not None:
        raise DeployError(f"target_capacity: Serve takes it only from a config; {_USE_PRINT}")
    if any(entry.autoscaling_policy for entry in _entries(schema, names)):
        raise DeployError(f"autoscaling_policy: Serve takes it only from a config; {_USE_PRINT}")


def _connect(address: str) -> ExitStack:
    try:
        cluster = ray_internals.find_cluster_address(address) if address == "auto" else address
        if cluster not in (None, "local"):  # for which Ray would start a new one
            return join_cluster(cluster, serve_log_level=logging.ERROR)
    except ConnectionError:
        pass
    raise DeployError(
        f"no Ray cluster is running at {address}; start one, name it with --address, "
        "or use `serve run`, which starts its own"
    )


@contextmanager
def _losing_serve_explained() -> Iterator[None]:
    try:
        yield
    except (RayActorError, RayServeException) as error:
        last_line = str(error).strip().rpartition("\n")[-1]
        raise DeployError(f"Serve was shut down, or refused the change: {last_line}") from None


def _entries(schema: ServeDeploySchema, names: Collection[str]) -> list[ServeApplicationSchema]:
    """Return these entries of a config. One that has no `logging_config` gets the config's."""
    entries = [entry for entry in schema.applications if entry.name in names]
    for entry in entries:
        if entry.logging_config is None:
            entry.logging_config = schema.logging_config
    return entries


def _plan_entry(config: Config, entry: ServeApplicationSchema, nodes: list[Node]) -> ChangePlan:
    return plan_change(WantedApplication(config, entry), read_application(entry.name), nodes)


def _plan_arguments(config: Config, app: str | None, nodes: list[Node]) -> ChangePlan:
    """Plan a file of arguments alone. The application keeps its name, its route and its environment."""
    names = [app] if app else foredraft_applications() or [DEFAULT_APP_NAME]
    if len(names) > 1:
        raise DeployError(f"choose an application with --app, one of {', '.join(names)}")
    entry = ServeApplicationSchema(name=names[0], import_path="foredraft:build")
    running = read_application(entry.name)
    if running is not None:
        kept = {"route_prefix": running.details.route_prefix, "runtime_env": running.runtime_env}
        entry = entry.model_copy(update=kept)
    return plan_change(WantedApplication(config, entry), running, nodes)


def _say_what_is_left_alone(file: ConfigFile, schema: ServeDeploySchema) -> None:
    for entry in schema.applications:
        if entry.name not in file.applications | file.doors:
            _say(f"{entry.name}: left alone, since it is not Foredraft's.")
    if not ray_internals.is_serve_running():
        return
    instance = read_instance()
    if not file.is_arguments_alone:
        for name in instance.applications.keys() - {entry.name for entry in schema.applications}:
            _say(f"{name}: left running, though the file does not have it.")
    for option in schema.http_options.model_fields_set & {"host", "port"}:
        current = getattr(instance.http_options, option, None)
        if current is not None and getattr(schema.http_options, option) != current:
            _say(f"http_options.{option}: stays {current}, since Serve takes it only when it starts.")


def _start_serve(file: ConfigFile, schema: ServeDeploySchema) -> None:
    """Start Serve as `serve run` would for this file, unless it is running."""
    if ray_internals.is_serve_running():
        return
    if file.is_arguments_alone:
        serve.start()
        return
    serve.start(
        proxy_location=schema.proxy_location,
        http_options=schema.http_options.model_dump(),
        grpc_options=schema.grpc_options.model_dump(),
        logging_config=schema.logging_config,
        tracing_config=schema.tracing_config,
        controller_options=schema.controller_options,
    )
