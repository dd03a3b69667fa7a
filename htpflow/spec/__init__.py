"""From YAML to frozen Pipelines, and the table of SoCs."""
