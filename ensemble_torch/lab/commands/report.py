"""`ensemble-torch report`: tables and figures for a paper, from finished run folders."""

import argparse

HELP = "write a table of paired differences and figures from run folders"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folders", nargs="+", metavar="FOLDER", help="finished runs or sweeps")
    add("--baseline", metavar="AGENT", help="the agent to compare with (default: the first)")
    add("--out", metavar="DIR", help="where to write (default: FOLDER/report)")


def run(args: argparse.Namespace) -> int:
    from ensemble_torch.lab.results.report import default_folder, write_report

    out = args.out or default_folder(args.folders[0])
    print(write_report(args.folders, args.baseline, out))
    print(f"Wrote the table (.md, .tex) and the figures (.pdf, .png) to {out}")
    return 0
