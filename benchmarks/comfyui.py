"""aimdo beside comfy-aimdo, under an unmodified ComfyUI on GPU 0: `comfyui.py FOLDER`, where FOLDER/ComfyUI is.

Every run is a process of its own. They all import at once, and then take turns.
"""

import itertools
import json
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import comfyui_drive as drive
import result_files

SIZES = {"5gb": "3", "12gb": "8"}  # with the GiB of VRAM that each gets
OPTIONS = ["--lora"], ["--grab-gb", "2"], ["--disable-pinned-memory"]
WITHOUT = {"static": ["--disable-dynamic-vram"], "novram": ["--disable-dynamic-vram", "--novram"]}
MEASURES = {
    "Steady step": lambda out: (1e3 * out["s_per_step"], "ms"),
    "First step": lambda out: (1e3 * out["runs"][0]["first_step_s"], "ms"),
    "First step of the second run": lambda out: (1e3 * out["runs"][1]["first_step_s"], "ms"),
    "Peak host memory": lambda out: (out["rss"] / 1024, "MiB"),
    "Resident weights": lambda out: (out["loaded_mb"], "MiB"),
}


def in_child(folder, *arguments):
    def wait_for_turn(gib):
        print("ready", flush=True)
        sys.stdin.readline()
        return start_ballast(gib)

    start_ballast, drive.start_ballast, drive.HERE = drive.start_ballast, wait_for_turn, Path(folder).resolve()
    sys.argv[1:] = arguments
    drive.main()
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


def run_all(folder, work, runs):
    """Each run is a contender, a size and flags."""
    children, drive.HERE = [], Path(folder)
    list(drive.unpack("wheels", work))  # now, or the runs would race to do it
    for who, size, *flags in runs:
        shapes, stem = drive.flux_shapes(*drive.SIZES[size][:3]), f"{size}-0.safetensors"
        drive.write_safetensors(work / f"flux-{stem}", shapes, 0)
        drive.write_safetensors(work / f"lora-{stem}", drive.lora_shapes(shapes), 1, 0.5)
        python = [sys.executable, *([] if who == "comfy-aimdo" else ["-m", "aimdo", "run"])]
        flags += ["--size", size, "--vram-gb", SIZES[size], "--work", work]
        flags += WITHOUT.get(who, [])
        with open(work / f"{len(children)}.log", "w") as log:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log, "text": True}
            children.append(subprocess.Popen([*python, __file__, "child", folder, *flags], **pipes))
    firsts = [child.stdout.readline() for child in children]
    for number, (run, child, first) in enumerate(zip(runs, children, firsts, strict=True)):
        line, rss = (first + child.communicate("\n", timeout=300)[0]).splitlines()[-2:]
        out = json.loads(line) | {"rss": int(rss)}
        (work / f"{number}.json").write_text(json.dumps(out))
        if "error" in out or not (out["ok"] or run[0] in WITHOUT):
            sys.exit(f"{run} failed: {line}\n{(work / f'{number}.log').read_text()[-3000:]}")
        yield run, out


def main():
    parser = result_files.parser(__doc__)
    parser.add_argument("folder")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-checksums", action="store_true")
    parser.add_argument("--work", type=Path, help="for 17 GB of checkpoints (default: a new folder in /dev/shm)")
    options = parser.parse_args()
    chosen = [sum(each, []) for count in range(4) for each in itertools.combinations(OPTIONS, count)]  # noqa: RUF017
    chosen = [] if options.no_checksums else chosen
    checked = [(who, "5gb", *flags) for flags in chosen for who in ("aimdo", "static")]
    checked += [(who, "5gb", "--lora") for who in ("comfy-aimdo", "novram") if chosen]
    timed = [(who, size, "--steps", "10") for size in SIZES for who in ("aimdo", "comfy-aimdo")]
    with tempfile.TemporaryDirectory(dir="/dev/shm") as work:  # comfy_aimdo drops what it reads from the cache
        results = list(run_all(options.folder, options.work or Path(work), checked + timed * options.rounds))

    def figure(measure, *run):
        figures = [MEASURES[measure](out) for each, out in results if each == (*run, "--steps", "10")]
        return statistics.median(value for value, _ in figures), figures[0][1]

    rows = []
    for size, measure in itertools.product(SIZES, MEASURES):
        (ours, unit), (theirs, _) = figure(measure, "aimdo", size), figure(measure, "comfy-aimdo", size)
        model = size.replace("gb", " GB")
        rows.append(
            {
                "model": model,
                "measure": measure,
                "unit": unit,
                "aimdo": ours,
                "peer": theirs,
                "ratio": ours / theirs,
            }
        )
    checksums = [
        {"contender": who, "size": size, "flags": flags, "runs": [run["checksum"] for run in out["runs"]]}
        for (who, size, *flags), out in results
    ]
    figures, (_, last) = {"medians": rows, "checksums": checksums}, results[-1]
    versions = {"ComfyUI": last["comfyui"]}
    command = f"comfyui.py FOLDER --rounds {options.rounds}" + " --no-checksums" * options.no_checksums
    result_files.save(options.out, "comfyui", command, figures, gpu=last["gpu"], versions=versions)


if __name__ == "__main__":
    in_child(*sys.argv[2:]) if sys.argv[1:2] == ["child"] else main()
