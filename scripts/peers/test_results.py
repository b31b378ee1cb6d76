"""The figures, tables and chart that follow from a run. None of it needs PyTorch."""

import tempfile
import unittest
from pathlib import Path
from xml.etree import ElementTree

from report import chart
from results import Results, Row
from tables import markdown_report, terminal_report


def example() -> Results:
    rows = [
        Row("gemm-decode", "M1", "", 1e6, 40e6, "k", 20.0, {"cublas": 80.0}),
        Row("gemm-prefill", "M512", "", 4e9, 1e6, "k", 10.0, {"cublas": 10.0}),
        Row("attention", "S<1>", "sm80", 1e6, 1e6, "k", 10.0, {"cudnn": 5.0, "flash": 20.0}),
        Row("attention", "S2", "sm80", 1e6, 1e6, "", None, {"cudnn": 5.0}, {"ours": "wrong result"}),
    ]
    return Results("NVIDIA H100", "PyTorch", "peers", 800.0, 4.0, rows, {"quack": "No module named 'quack'"})


class ResultsTest(unittest.TestCase):
    def test_a_set_is_judged_by_each_cases_fastest_peer(self) -> None:
        summaries = {it.name: (it.cases, round(it.mean, 9), it.worst) for it in example().summaries()}
        self.assertEqual(summaries["gemm, all"], (2, 2.0, 1.0))
        self.assertEqual(summaries["attention [sm80]"], (2, 0.5, 0.5))
        self.assertEqual([it.worst for it in example().summaries("flash")], [None, None, 2.0, None])

    def test_a_set_names_its_strongest_peer_and_the_run_those_it_lacks(self) -> None:
        report = markdown_report(example())
        self.assertIn("| 0.500x | cudnn | cudnn 0.500x (0.500x), flash 2.000x (2.000x) |", report)
        self.assertIn("NOT RUN quack: No module named 'quack'", report)

    def test_a_rate_is_in_the_unit_that_limits_it(self) -> None:
        results = example()
        self.assertEqual(results.rate(results.rows[0]), ("2.00 TB/s", 0.5))
        self.assertEqual(results.rate(results.rows[1]), ("400 TFLOP/s", 0.5))
        results.rows[1].fp8 = True
        self.assertEqual(results.rate(results.rows[1]), ("400 TFLOP/s", 0.25))

    def test_a_failed_case_shows_everywhere(self) -> None:
        self.assertIn("FAILED attention [sm80] S2: ours: wrong result", terminal_report(example()))
        self.assertIn("| attention [sm80] | 1 of 2 |", markdown_report(example()))
        texts = [node.text for node in ElementTree.fromstring(chart(example()))]
        self.assertLessEqual({"failed", "S<1>", "4.00"}, set(texts))

    def test_a_saved_run_reads_back(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            example().save(Path(folder) / "run.json")
            self.assertEqual(Results.load(Path(folder) / "run.json"), example())
