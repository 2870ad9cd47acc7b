"""Run what a suite still needs, in one process or several, and save each result as it comes."""

from __future__ import annotations

import gc
import multiprocessing
import time
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, ThreadPoolExecutor, wait
from pathlib import Path

import torch

from benchmarks.quality import plan, results, train
from benchmarks.quality.cases import Case
from benchmarks.quality.results import Job, Result


def _run(case: Case, job: Job, folders: train.Folders) -> tuple[Result, float]:
    start = time.monotonic()
    result = train.run(case, job, folders)
    gc.collect()  # Trainer's parts refer to each other, and other workers need the memory
    torch.cuda.empty_cache()
    return result, time.monotonic() - start


def execute(cases: Sequence[Case], folders: train.Folders, path: Path, workers: int = 1) -> list[Job]:
    """Returns the runs that raised an error. The others go on, and the next call tries those again."""
    by_name = {case.name: case for case in cases}
    done = results.read(path)
    running: dict[Future[tuple[Result, float]], Job] = {}
    failed: list[Job] = []
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(workers, spawn) if workers > 1 else ThreadPoolExecutor(1) as pool:
        while True:
            ready = [job for job in plan.pending(cases, done) if job not in (*running.values(), *failed)]
            for job in ready[: workers - len(running)]:
                running[pool.submit(_run, by_name[job.case], job, folders)] = job
            if not running:
                return failed
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                job = running.pop(future)
                if error := future.exception():
                    failed.append(job)
                    print(f"{job} failed: {error!r}", flush=True)
                    continue
                done[job], seconds = future.result()
                results.append(path, job, done[job])
                print(f"{job}: {done[job].loss:.4f} in {seconds:.0f} s", flush=True)
