"""Finds and reads the config file, for the daemon and for commands."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from slurmrecover.config import yaml_file
from slurmrecover.config.checks import CHECKS
from slurmrecover.config.schema import Config, Slurm
from slurmrecover.config.yaml_file import ConfigError

DEFAULT_PATH = Path("/etc/slurmrecover/config.yaml")


@dataclass
class Settings:
    """The config that is in force. A reload replaces it."""

    now: Config
    path: Path = DEFAULT_PATH


def load(path: Path) -> Config:
    return msgspec.convert(read_settings(path), Config)


def load_default() -> Config:
    return load(DEFAULT_PATH) if os.path.lexists(DEFAULT_PATH) else Config()


def load_if_readable() -> Config:
    """For commands that anyone may run."""
    return load_default() if os.access(DEFAULT_PATH, os.R_OK) else Config()


def load_leniently() -> Config:
    """Also where the config is wrong, which a job's owner cannot fix."""
    try:
        return load_default()
    except ConfigError:
        return Config()


def slurm_settings() -> Slurm:
    return load_leniently().slurm


def read_settings(path: Path) -> dict[str, Any]:
    return yaml_file.read(path, Config, checks=CHECKS)
