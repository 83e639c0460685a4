# Becomes /etc/slurmrecover/config.yaml, which every user can read. docs/config.md has the keys.
# Without this variable, each node keeps the config that it has.
slurmrecover_config:
  mode: observe  # act, once slurmrecover doctor and slurmrecover drill pass
