"""Time `jbc train --folds 5` against peers/whole_job.py, with empty caches and with another seed.

    python -m tools.benchmarks.whole_job BREAKHIS [--rounds 3]

The runs are interleaved, and the table gives medians. Run it once beforehand to download weights.
"""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import median

from tools.benchmarks.processes import run_jbc, run_python
from tools.benchmarks.timing import format_table


def run_round(data: Path, scratch: Path) -> dict[str, tuple[float, float]]:
    """Return the seconds and the AUC of the peer script and of two jbc runs."""
    peer = run_python("-m", "tools.benchmarks.peers.whole_job", data)
    results = {"The script": (peer.seconds, json.loads(peer.output.splitlines()[-1])["auc"])}
    for seed, name in enumerate(["jbc, empty caches", "jbc, another seed"]):
        run = scratch / f"run-{seed}"
        process = run_jbc("train", data, "--folds", 5, "--seed", seed, "--out", run, cache=scratch)
        metrics = json.loads((run / "metrics.json").read_text())
        results[name] = process.seconds, metrics["test"]["auc"]["value"]
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    rounds = []
    for _ in range(args.rounds):
        with tempfile.TemporaryDirectory() as scratch:
            rounds.append(run_round(args.data, Path(scratch)))
    rows = []
    for name, (_, auc) in rounds[0].items():
        seconds = median(round_results[name][0] for round_results in rounds)
        ratios = [
            round_results["The script"][0] / round_results[name][0] for round_results in rounds
        ]
        ratio_text = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        rows.append([name, f"{seconds:.1f}", ratio_text, f"{auc:.2f}"])
    print(format_table(["", "Seconds", "Times as fast", "AUC"], rows))


if __name__ == "__main__":
    main()
