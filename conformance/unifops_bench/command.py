"""Time each op beside its installed peers."""

import argparse
import sys


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "filters", nargs="*", metavar="TEXT", help="run only workloads whose names contain one of these"
    )
    parser.add_argument(
        "--rounds", type=int, choices=range(1, 101), default=5, metavar="N", help="turns per contender (5)"
    )


def run(arguments: argparse.Namespace) -> int:
    import unifops
    from unifops_bench.runner import measure, missing_packages
    from unifops_bench.workloads import WORKLOADS

    chosen = [each for each in WORKLOADS if any(text.lower() in each.name for text in arguments.filters or [""])]
    if not chosen:
        print(
            "unifops bench: no workload matches. There are:",
            *(each.name for each in WORKLOADS),
            sep="\n  ",
            file=sys.stderr,
        )
        return 2
    print(f"Median milliseconds per call, on {unifops.get_num_threads()} threads. Ratios are to the fastest peer.")
    if missing := missing_packages():
        print(f"Peers from {', '.join(missing)} are not installed; the 'bench' extra brings them.")
    for workload in chosen:
        result = measure(workload, arguments.rounds)
        fastest = min(result.peers.values(), default=None)
        print(f"\n{workload.name}")
        for framework, seconds in result.ours.items():
            print(_line(f"unifops on {framework}", seconds) + (f"{fastest / seconds:8.2f}x" if fastest else ""))
        for name, seconds in sorted(result.peers.items(), key=lambda item: item[1]):
            print(_line(name, seconds))
        for name, reason in result.left_out.items():
            print(f"  {name} is left out: it {reason}")
        sys.stdout.flush()
    return 0


def _line(name: str, seconds: float) -> str:
    return f"  {name:<40}{seconds * 1e3:10.3f}"
