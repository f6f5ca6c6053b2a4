"""Validate a file as Serve does."""

from pydantic import ValidationError
from ray.serve.schema import ServeDeploySchema

from foredraft.cli.inputs.configs import ConfigFile
from foredraft.cluster.errors import DeployError


def serve_schema(file: ConfigFile) -> ServeDeploySchema:
    """Return the file's Serve config, or raise a `DeployError` that names each bad field."""
    try:
        return ServeDeploySchema.model_validate(file.serve_config)
    except ValidationError as error:
        # The values are left out, since they may be whole applications with their secrets.
        problems = [
            f"{'.'.join(map(str, each['loc'])) or 'config'}: {each['msg']}" for each in error.errors()
        ]
        raise DeployError("\n".join([f"{file.path}: Serve refuses it", *problems])) from None
