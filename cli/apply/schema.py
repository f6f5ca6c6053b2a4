"""Validate a file as Serve does."""

from pydantic import ValidationError
from ray.serve.schema import ServeApplicationSchema, ServeDeploySchema

from foredraft.cli.inputs.configs import ConfigFile
from foredraft.cluster.errors import DeployError


def serve_schema(file: ConfigFile) -> ServeDeploySchema:
    """Return the file's Serve config, or raise a `DeployError` that names each bad field."""
    try:
        schema = ServeDeploySchema.model_validate(file.serve_config)
    except ValidationError as error:
        # The values are left out, since they may be whole applications with their secrets.
        problems = [
            f"{'.'.join(map(str, each['loc'])) or 'config'}: {each['msg']}" for each in error.errors()
        ]
        raise DeployError("\n".join([f"{file.path}: Serve refuses it", *problems])) from None
    for entry in schema.applications:
        _require_variables_of_text(entry)
    return schema


def _require_variables_of_text(entry: ServeApplicationSchema) -> None:
    """Serve's schema takes any value, though Ray then fails on one that is not text."""
    variables = entry.runtime_env.get("env_vars") or {}
    if not isinstance(variables, dict):
        raise DeployError(f"{entry.name}: runtime_env.env_vars must map each variable's name to its value")
    for name, value in variables.items():
        if not isinstance(value, str):
            raise DeployError(f"{entry.name}: runtime_env.env_vars.{name} must be text; put it in quotes")
