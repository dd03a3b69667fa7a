"""`doit` builds the specs in pipelines/. Any repository can copy this file."""

from htpflow import Pipelines

pipelines = Pipelines("pipelines")
DOIT_CONFIG = pipelines.doit_config()
