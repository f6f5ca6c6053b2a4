"""The status's table of LoRA adapters."""

from foredraft.cli.status.adapters import adapter_table
from foredraft.cluster.status import AdapterStatus, Status
from tests.support.source import ROOT

STORED = Status.model_validate_json((ROOT / "tests/released/2ed99c4/status.json").read_bytes())


def test_an_application_without_adapters_has_no_rows():
    assert adapter_table(STORED).rows == []


def test_each_name_is_summed_over_the_targets():
    reports = [
        {"base": AdapterStatus(), "a": AdapterStatus(requests=1, rounds=10, proposed=30, accepted=30)},
        {"base": AdapterStatus(), "a": AdapterStatus(requests=2, rounds=30, proposed=90, accepted=0)},
    ]
    targets = [STORED.targets[0].model_copy(update={"adapters": report}) for report in reports]
    table = adapter_table(STORED.model_copy(update={"targets": targets}))
    assert table.rows == [["base", "0", "0", "-", "-"], ["a", "3", "40", "1.75", "25%"]]
    assert len(table.headings) == len(table.rows[0])
