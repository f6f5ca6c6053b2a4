"""The LoRA adapters that a configuration names: where they are, and the checks of those names.

The adapters' files are checked by `engine/launch/adapter_files.py`, since only a target's node needs them.
"""

import json
from collections import Counter
from collections.abc import Iterator, Mapping

from foredraft.cluster.config import Config
from foredraft.cluster.config.model_names import Adapter, adapters, base_names
from foredraft.drafters.checkpoints.checkpoint import Checkpoint
from foredraft.drafters.checkpoints.pair import Pair, locate
from foredraft.drafters.methods.method import Advice

KEY = "target.engine_args: lora_modules"

_FORMS = "a list whose entries are `NAME=PATH`, without a comma, or `{name: NAME, path: PATH}`"


def open_adapter(pair: Pair, adapter: Adapter) -> Checkpoint:
    """Return an adapter's files. vLLM looks for those of a hub name in the hub's default cache."""
    return Checkpoint(
        key=f"{KEY}: adapter {adapter.name!r}",
        name=locate(adapter.path, pair.base),
        token=pair.target.token,
        offline=pair.target.offline,
    )


def located_entries(pair: Pair) -> object:
    """Return `lora_modules` with the full path of each folder, or as it is if an entry cannot be read."""
    config = pair.config
    if not adapters(config) or _has_unreadable_entries(config):
        return config.target.engine_args.get("lora_modules")
    return [
        {**_stated_fields(entry), "name": adapter.name, "path": locate(adapter.path, pair.base)}
        for entry, adapter in zip(_entries(config), adapters(config), strict=True)
    ]


def adapter_names(pair: Pair) -> Iterator[str]:
    """Check that `lora_modules` can be read, is switched on, and gives each adapter a name of its own."""
    config = pair.config
    options = config.target.engine_args
    if _has_unreadable_entries(config):
        yield f"{KEY} cannot be {options['lora_modules']!r}; write {_FORMS}"
        return
    uses_of_name = Counter(adapter.name for adapter in adapters(config))
    if uses_of_name and not options.get("enable_lora"):
        yield f"{KEY} needs `enable_lora: true` beside it; set that, or remove the adapters"
    for name, uses in uses_of_name.items():
        if uses > 1:
            yield f"{KEY}: {uses} adapters are named {name!r}; give each a name of its own"
        if name in base_names(config):
            yield f"{KEY}: the adapter {name!r} has the name of the model itself; give it another"
    if len(uses_of_name) > 1 and "max_loras" not in options:
        yield Advice(
            f"{KEY}: a batch holds one adapter at a time, so requests for the others wait; "
            f"set `max_loras: {len(uses_of_name)}` to serve them all at once"
        )


def _entries(config: Config) -> list[object]:
    """The entries of `lora_modules`, less the empty ones, which vLLM skips."""
    given = config.target.engine_args.get("lora_modules")
    entries = given if isinstance(given, list) else [given]
    return [entry for entry in entries if entry not in (None, "")]


def _has_unreadable_entries(config: Config) -> bool:
    complete = [adapter for adapter in adapters(config) if adapter.name and adapter.path]
    return len(complete) < len(_entries(config))


def _stated_fields(entry: object) -> Mapping[str, object]:
    """The keys of an entry that is a mapping or a JSON object. `NAME=PATH` has none."""
    if isinstance(entry, str) and entry.lstrip().startswith("{"):
        entry = json.loads(entry)
    return entry if isinstance(entry, Mapping) else {}
