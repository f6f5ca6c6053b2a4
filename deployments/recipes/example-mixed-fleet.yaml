# A target pool on each kind of node. Drafters stay on MI300X, and features cross the network in 8 bits.
http_options: {host: 127.0.0.1}
applications:
- name: llm
  import_path: foredraft:build
  args:
    preset: gemma-4-31b
    hardware: [mi300x, mi355x]
    placement: disaggregated
    speculation: {method: eagle3, model: RedHatAI/gemma-4-31B-it-speculator.eagle3}
    target: {min_replicas: 1, max_replicas: 3}
    drafter: {hardware: mi300x, gpus: 0.5, max_replicas: 4, eight_bit_features: true}
