"""Where each released name has gone. `old_paths.py` keeps the old ones working, with a warning.

Paths are below `foredraft`, and a row has one of three forms:

- `old.module` to `new.module`: each name of the old module is now in the new one.
- `old.module:name` to `new.module:new_name`: this name went elsewhere, or has changed.
- `module:Class.old` to `module:Class.new`: an attribute was renamed. Both sides name the class as it is now.
"""

MOVES = {
    "cluster.acceptance": "cluster.policies.acceptance",
    "cluster.capacity": "cluster.policies.capacity",
    "cluster.config.speculation:Speculation.trims": (
        "cluster.config.speculation:Speculation.verifies_adaptively"
    ),
    "cluster.costs": "cluster.policies.costs",
    "cluster.graphs": "cluster.placement.graphs",
    "cluster.hardware": "cluster.placement.hardware",
    "cluster.length": "cluster.policies.length",
    "cluster.memory": "cluster.placement.memory",
    "cluster.memory:Memory": "cluster.placement.memory:MemorySplit",
    "cluster.overlap": "cluster.policies.overlap",
    "cluster.pairing": "cluster.policies.pairing",
    "cluster.pairing:pair": "cluster.policies.pairing:assign_drafters",
    "cluster.placement": "cluster.placement.seating",
    "cluster.policies.overlap:GuessCost.observe_rest": (
        "cluster.policies.overlap:GuessCost.observe_unused_idle_time"
    ),
    "cluster.pools": "cluster.placement.pools",
    "cluster.pools:Demand": "cluster.placement.pools:DeploymentSpec",
    "cluster.pools:demands": "cluster.placement.pools:deployment_specs",
    "cluster.presets": "cluster.config.presets",
    "cluster.routing": "cluster.policies.routing",
    "cluster.scaling": "cluster.policies.scaling",
    "cluster.scaling:Memory": "cluster.policies.scaling:ScalingState",
    "cluster.section": "cluster.config.section",
    "cluster.speculation": "cluster.config.speculation",
    "deployments.planning": "deployments.startup.planning",
    "deployments.vetting": "deployments.startup.vetting",
    "drafters.checkpoints": "drafters.checkpoints.checkpoint",
    "drafters.checkpoints:Stored": "drafters.checkpoints.headers:StoredTensor",
    "drafters.methods.checks:listed": "drafters.methods.tensors:short_list",
    "drafters.methods.checks:missing": "drafters.methods.tensors:missing_at_top_level",
    "drafters.methods.checks:missing_from_head": "drafters.methods.tensors:missing_from_head",
    "drafters.methods.checks:missing_layer_parts": "drafters.methods.tensors:missing_layer_parts",
    "drafters.methods.checks:report_missing": "drafters.methods.tensors:report_missing",
    "drafters.methods.checks:target_tensors": "drafters.methods.tensors:target_tensors",
    "drafters.methods.checks:whole_model": "drafters.methods.tensors:missing_from_model",
    "drafters.methods.mtp:modules": "drafters.methods.mtp:module_count",
    "drafters.pair": "drafters.checkpoints.pair",
    "drafters.pair:outruns_drafter": "drafters.checkpoints.pair:exceeds_drafter_context",
    "drafters.review": "drafters.checkpoints.review",
    "drafters.settings": "drafters.checkpoints.drafter_config",
    "drafters.sizes": "drafters.checkpoints.sizes",
    "drafters.weights": "drafters.checkpoints.weights",
    "kernels.attention": "kernels.cpu.attention",
    "kernels.capture": "kernels.cpu.capture",
    "kernels.linear": "kernels.cpu.linear",
    "kernels.pointwise": "kernels.cpu.pointwise",
    "kernels.simd": "kernels.cpu.simd",
    "kernels.threads": "kernels.cpu.threads",
    "kernels.transfer": "kernels.gpu.transfer",
    "kernels.verify": "kernels.gpu.verify",
    "telemetry.export": "telemetry.export.queue",
    "telemetry.files": "telemetry.export.files",
    "telemetry.metrics": "deployments.target.metrics",
    "telemetry.otlp": "telemetry.export.otlp",
    "telemetry.reading": "telemetry.analysis.reading",
    "telemetry.reading:StoredSpan": "telemetry.analysis.stored:StoredSpan",
    "telemetry.spans": "telemetry.tracing.spans",
    "telemetry.summary": "telemetry.analysis.summary",
    "telemetry.timeline": "telemetry.analysis.timeline",
    "telemetry.tracer": "telemetry.tracing.tracer",
}
