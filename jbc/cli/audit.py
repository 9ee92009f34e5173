"""The command `jbc audit`."""

import json
from typing import Any

import click

from jbc.cli.config_flags import build_config
from jbc.cli.options import config_options


@click.command()
@click.argument("data")
@click.option("--json", "as_json", is_flag=True, help="Print all findings as JSON.")
@config_options
def audit(data: str, as_json: bool, **options: Any) -> None:
    """Check a data set before training.

    Counts the classes and patients of DATA, and lists duplicates, conflicting labels, unreadable
    files, and data leakage in a predefined split. Reports whether image size, compression, the
    scanner or another confounder predicts the class.
    """
    from jbc.commands.audit import audit as audit_data
    from jbc.commands.audit import format_audit

    findings = audit_data(data, build_config(**options))
    click.echo(json.dumps(findings, indent=1) if as_json else format_audit(findings))
