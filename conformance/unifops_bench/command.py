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
    parser.add_argument("--framework", type=_names, metavar="NAMES", help="run only these, such as numpy,torch,onnx")


def _names(text: str) -> list[str]:
    return text.split(",")


def run(arguments: argparse.Namespace) -> int:
    import unifops
    from unifops_bench.runner import WITH_PEERS, measure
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
    installed = list(unifops.frameworks())
    if unknown := set(arguments.framework or ()) - set(installed):
        print(f"unifops bench: --framework takes {', '.join(installed)}, got {', '.join(unknown)}", file=sys.stderr)
        return 2
    print(f"Median milliseconds per call, on {unifops.get_num_threads()} threads. Ratios are to the fastest peer.")
    if missing := [name for name in WITH_PEERS if name not in installed]:
        print(f"Not installed, so without their peers: {', '.join(missing)}. The 'all' extra brings them.")
    for workload in chosen:
        result = measure(workload, arguments.rounds, arguments.framework or installed)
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
