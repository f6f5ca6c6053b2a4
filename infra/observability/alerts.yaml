groups:
- name: foredraft
  rules:
  - alert: ForedraftAcceptanceCollapse
    # Of the drafter's first drafts, verified or not, which depend on neither the proposal length nor lookups.
    expr: |
      sum by (application) (rate(ray_foredraft_right_first_drafts_total[5m]))
        / sum by (application) (rate(ray_foredraft_first_drafts_total[5m]))
      < 0.5 * sum by (application) (rate(ray_foredraft_right_first_drafts_total[1h] offset 15m))
        / sum by (application) (rate(ray_foredraft_first_drafts_total[1h] offset 15m))
      or max by (application) (ray_foredraft_drafter_broken) == 1
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: "{{ $labels.application }}: acceptance has halved, or the drafter is broken"

  - alert: ForedraftSpeculationSlowerThanPlain
    # Each target times plain steps now and then, and compares its rounds with those.
    expr: |
      avg by (application) (ray_foredraft_speedup > 0) < 0.95
      and max by (application) (ray_foredraft_proposal_length) > 0
      and sum by (application) (rate(ray_foredraft_rounds_total[5m])) > 0
    for: 10m
    labels: {severity: warning}
    annotations:
      summary: "{{ $labels.application }}: drafting costs more than it gains; use num_speculative_tokens auto"

  - alert: ForedraftDrafterDown
    expr: |
      min by (application) (ray_foredraft_drafter_connected) == 0
      or sum by (application) (rate(ray_foredraft_rounds_without_drafter_total[2m]))
        / sum by (application) (rate(ray_foredraft_rounds_total[2m])) > 0.5
    for: 3m
    labels: {severity: warning}
    annotations:
      summary: "{{ $labels.application }}: targets are decoding without their drafter"

  - alert: ForedraftTargetStalled
    # Over a window, since a stalled replica may be replaced before anyone has looked.
    expr: max by (application) (max_over_time(ray_foredraft_target_stalled[10m])) == 1
    labels: {severity: warning}
    annotations:
      summary: "{{ $labels.application }}: a target's engine has had work and taken no step; see the replica's log"
