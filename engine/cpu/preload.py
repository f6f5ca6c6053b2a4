"""What the fork server imports, once for the engine and all its ranks."""

import vllm.v1.engine.core  # noqa: F401

import foredraft.engine.cpu.worker  # noqa: F401
from foredraft.engine.cpu.prefork import use_start_method

use_start_method("fork")  # for the ranks of a tensor-parallel engine
