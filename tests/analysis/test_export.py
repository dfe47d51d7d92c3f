import csv

import pytest

from perwatt.analysis.export import requests_csv
from perwatt.records.load import Load, RequestClass
from perwatt.records.run import RequestRecord, Run


@pytest.mark.parametrize(("simulated", "cell"), [(True, "true"), (False, "false")])
def test_each_row_says_whether_it_is_simulated(simulated, cell):
    requests = [RequestRecord(class_name="main", status="failed", scheduled_s=t, sent_s=t, ended_s=3) for t in (1, 2)]
    load = Load(classes={"main": RequestClass()})
    run = Run(load=load, window_start_s=0, window_end_s=4, requests=requests, simulated=simulated)
    assert [row["simulated"] for row in csv.DictReader(requests_csv([run]).splitlines())] == [cell, cell]
